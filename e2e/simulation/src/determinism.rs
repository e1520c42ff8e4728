//! Makes all that a controller can ask of the system follow from the seed.
//!
//! Hash order and the wall clock come from two functions of the C library, which this binary replaces. So a new map,
//! `select!` or timestamp in a controller needs no seam of its own.

#![expect(unsafe_code, reason = "std's hash keys, the wall clock and tokio's random numbers have no stable setting")]

use std::{
    cell::Cell,
    ffi::{c_int, c_uint},
    mem::ManuallyDrop,
    panic,
    sync::LazyLock,
    thread,
};

use rustix::time::{ClockId, Timespec};
use tokio::{runtime::Builder, task::LocalSet, time::Instant};

use crate::objects::NODE;

/// The start of 2026, where the wall clock stands when a history begins.
const EPOCH: i64 = 1_767_225_600;
/// Unoptimised, the controllers' futures need more than a thread's default.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
    static STARTED: Cell<Option<Instant>> = const { Cell::new(None) };
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// tokio seeds each new builder from a counter of the whole process, so only the first is the same in every run.
static FIRST_BUILDER: LazyLock<Builder> = LazyLock::new(|| {
    // SAFETY: only std reads the environment in this binary, and it does so under a lock.
    unsafe { std::env::set_var("NODE_NAME", NODE) };
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.set(true);
        report(panic);
    }));
    thread::spawn(Builder::new_current_thread).join().unwrap()
});

/// Runs `history` on a paused clock. It has a thread of its own, because std draws its hash keys once for each thread.
pub fn run<T: Send>(seed: u64, history: impl AsyncFnOnce() -> T + Send) -> T {
    let body = || {
        SEED.set(seed);
        fastrand::seed(seed);
        // SAFETY: neither the original nor the copy is ever dropped, and `build` only clones what they both point to.
        let mut builder = ManuallyDrop::new(unsafe { std::ptr::read(&raw const *FIRST_BUILDER) });
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, async {
            STARTED.set(Some(Instant::now()));
            history().await
        })
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, body).unwrap();
        thread.join().unwrap_or_else(|_| panic!("the simulation has panicked with the seed {seed}"))
    })
}

/// Whether anything in this history has panicked. A controller catches its own panics, and tries again.
pub fn has_panicked() -> bool {
    HAS_PANICKED.get()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: c_uint) -> isize {
    let mut random = fastrand::Rng::with_seed(SEED.get());
    for offset in 0..length {
        // SAFETY: the caller owns `length` bytes at `buffer`.
        unsafe { buffer.wrapping_add(offset).write(random.u8(..)) };
    }
    length.cast_signed()
}

/// std asks only for the wall clock and the monotonic one. rustix reads the latter without the C library.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: c_int, time: *mut Timespec) -> c_int {
    let now = if clock == ClockId::Realtime as c_int {
        let elapsed = STARTED.get().map(|started| started.elapsed()).unwrap_or_default();
        Timespec { tv_sec: EPOCH + elapsed.as_secs().cast_signed(), tv_nsec: elapsed.subsec_nanos().into() }
    } else {
        rustix::time::clock_gettime(ClockId::Monotonic)
    };
    // SAFETY: the caller owns a `timespec` at `time`, which has the same layout on 64-bit Linux.
    unsafe { time.write(now) };
    0
}
