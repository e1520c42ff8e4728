//! Starts a program: reads its flags, sets up logs, metrics and signals, and runs its main function.

use std::{io::Write, process::ExitCode, time::Duration};

use super::{
    Fatal, Shutdown,
    flags::{self, Flags, Parsed, StrayWord},
    heap, log, metrics, signals,
};

/// The version that every program reports.
pub const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

/// What a program declares about itself.
pub struct Program {
    /// The name of its binary.
    pub name: &'static str,
    /// The first lines of its `--help`.
    pub about: &'static str,
    /// How its command line treats an argument that is not a flag.
    pub stray_word: StrayWord,
    /// The program's own crate, whose log lines show beside the engine's: `module_path!()` at its root.
    pub log_target: &'static str,
    /// The program's metrics, and those of the parts of the engine that it uses.
    pub metrics: &'static [&'static [metrics::Family]],
}

/// Reads the command line with `read`, sets up the process, and runs `main`.
///
/// `main` must return once its [`Shutdown`] is cancelled.
pub fn run<O>(
    program: &Program,
    read: impl Fn(&mut Flags) -> O,
    main: impl AsyncFnOnce(O, Shutdown) -> Result<(), Fatal>,
) -> ExitCode {
    let mut arguments = std::env::args_os();
    let invoked_as = arguments.next().unwrap_or_else(|| program.name.into());
    let read_all = |flags: &mut Flags| with_process_flags(flags, &read);
    // `print!` panics on a closed stream.
    let say = |mut stream: Box<dyn Write>, text: String, code: u8| {
        let _ = writeln!(stream, "{text}");
        ExitCode::from(code)
    };
    let complain = |text: String, code: u8| say(Box::new(std::io::stderr()), text, code);

    let usage = format!("{}\n\nUsage: {} [flags]\n", program.about, program.name);
    let ((options, logging, version), warnings) = match flags::parse(&usage, program.stray_word, arguments, read_all) {
        Ok(Parsed::Run { options, warnings, .. }) => (options, warnings),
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

/// A command line whose flags a program has accepted one by one.
pub struct Arguments<O> {
    /// The program's own options.
    pub options: O,
    /// A warning for each argument that is passed over.
    pub ignored: Vec<String>,
    /// Whether the flags for logging go together.
    pub logging: anyhow::Result<()>,
}

/// Reads `arguments` as [`run`] would, and starts nothing.
pub fn read_arguments<O>(
    program: &Program,
    arguments: &[String],
    read: impl Fn(&mut Flags) -> O,
) -> Result<Arguments<O>, flags::Error> {
    match flags::parse("", program.stray_word, arguments, |flags| with_process_flags(flags, &read))? {
        Parsed::Run { options: (options, logging, false), ignored, .. } => {
            Ok(Arguments { options, ignored, logging: logging.check() })
        }
        Parsed::Run { .. } | Parsed::Help(_) => Err(flags::Error::OnlyPrints),
    }
}

/// Gives the program's own options, those for logging, and `--version`.
fn with_process_flags<O>(flags: &mut Flags, read: impl Fn(&mut Flags) -> O) -> (O, log::Options, bool) {
    let options = read(flags);
    let logging = log::Options::read(flags);
    flags.group("Process");
    let version = flags.get("version", false, "Print the version and exit.");
    flags.without_effect("automaxprocs", false, "all work runs on one thread");
    (options, logging, version)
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
