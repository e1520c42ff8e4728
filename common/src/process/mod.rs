//! What every binary needs: flags, logs, metrics, the HTTP endpoint and signals.

pub mod clients;
pub mod flags;
mod heap;
pub mod http;
mod log;
pub mod metrics;
mod resources;
mod signals;

use std::{io::Write, process::ExitCode, time::Duration};

pub use tokio_util::sync::CancellationToken as Shutdown;

use self::flags::{Flags, Parsed, StrayWord};

pub const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

/// How a binary presents itself.
pub struct Program {
    pub name: &'static str,
    pub about: &'static str,
    pub stray_word: StrayWord,
    /// The program's own crate, whose log lines show beside the engine's: `module_path!()` in its `main.rs`.
    pub log_target: &'static str,
    /// The program's metrics, and those of the parts of the engine that it uses.
    pub metrics: &'static [&'static [metrics::Family]],
}

/// An error that ends the process, with the exit code that upstream gives it.
#[derive(Debug)]
pub struct Fatal {
    code: u8,
    error: anyhow::Error,
}

impl Fatal {
    pub fn with_code(code: u8, error: impl Into<anyhow::Error>) -> Self {
        Self { code, error: error.into() }
    }
}

impl std::fmt::Display for Fatal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&crate::text::with_causes(&*self.error))
    }
}

impl<E: Into<anyhow::Error>> From<E> for Fatal {
    fn from(error: E) -> Self {
        Self::with_code(1, error)
    }
}

/// Reads the command line with `read`, sets up the process and runs `main`, which returns once told to shut down.
pub fn run<O>(
    program: &Program,
    read: impl Fn(&mut Flags) -> O,
    main: impl AsyncFnOnce(O, Shutdown) -> Result<(), Fatal>,
) -> ExitCode {
    let mut arguments = std::env::args_os();
    let invoked_as = arguments.next().unwrap_or_else(|| program.name.into());
    let read_all = |flags: &mut Flags| {
        let options = read(flags);
        let logging = log::Options::read(flags);
        flags.group("Process");
        let version = flags.get("version", false, "Print the version and exit.");
        flags.without_effect("automaxprocs", false, "all work runs on one thread");
        (options, logging, version)
    };
    // `print!` panics on a closed stream.
    let say = |mut stream: Box<dyn Write>, text: String, code: u8| {
        let _ = writeln!(stream, "{text}");
        ExitCode::from(code)
    };
    let complain = |text: String, code: u8| say(Box::new(std::io::stderr()), text, code);

    let ((options, logging, version), warnings) = match flags::parse(program, arguments, read_all) {
        Ok(Parsed::Run { options, warnings }) => (options, warnings),
        Ok(Parsed::Help(text)) => return complain(text, 0),
        Err(error) => return complain(format!("{0}: {error}\nRun {0} --help for the flags.", program.name), 2),
    };
    if let Err(error) = logging.install(program.log_target) {
        return complain(format!("{}: {error}", program.name), 1);
    }
    if version {
        return say(Box::new(std::io::stdout()), format!("{} {VERSION}", invoked_as.display()), 0);
    }
    tracing::info!(program = program.name, version = VERSION, "Starting Outrigger");
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    match serve(program, options, main) {
        Ok(()) => ExitCode::SUCCESS,
        Err(fatal) => {
            tracing::error!(err = %fatal, "Exiting");
            ExitCode::from(fatal.code)
        }
    }
}

fn serve<O>(
    program: &Program,
    options: O,
    main: impl AsyncFnOnce(O, Shutdown) -> Result<(), Fatal>,
) -> Result<(), Fatal> {
    // One thread: the work is waiting on sockets, and each further thread costs a stack and an allocator arena.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let shutdown = signals::listen()?;
        metrics::install(program.name, VERSION, program.metrics)?;
        tokio::spawn(tidy_up());
        main(options, shutdown).await
    });
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn tidy_up() {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        metrics::fold_samples();
        heap::trim();
    }
}
