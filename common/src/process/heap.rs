//! Gives freed memory back to the system. glibc would keep whatever lies below a block that is still in use.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(super) fn trim() {
    #[expect(unsafe_code, reason = "no crate wraps this safely")]
    // SAFETY: this is glibc's signature, and the function accepts any argument at any time.
    unsafe extern "C" {
        safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(super) fn trim() {}
