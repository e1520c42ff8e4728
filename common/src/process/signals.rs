//! Turns stop signals into a shutdown request.
//!
//! The handlers go in before anything waits, because PID 1 of a container ignores a signal that it does not handle.

use std::io;

/// Is cancelled when the process is asked to stop.
pub type Shutdown = tokio_util::sync::CancellationToken;

/// The first signal asks for an orderly stop; a second ends the process at once.
pub fn listen() -> io::Result<Shutdown> {
    let mut next_signal = stop_signals()?;
    let shutdown = Shutdown::new();
    let request = shutdown.clone();
    let listener = async move {
        let signal = next_signal.recv().await;
        tracing::info!(signal, "Shutting down");
        request.cancel();
        let signal = next_signal.recv().await;
        tracing::error!(signal, "Exiting at once on a second signal");
        std::process::exit(1);
    };
    tokio::spawn(listener);
    Ok(shutdown)
}

fn stop_signals() -> io::Result<tokio::sync::mpsc::UnboundedReceiver<&'static str>> {
    let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
    macro_rules! forward {
        ($($name:literal => $signal:expr),* $(,)?) => {$({
            let (mut signal, sender) = ($signal?, sender.clone());
            tokio::spawn(async move { while signal.recv().await.is_some() && sender.send($name).is_ok() {} });
        })*};
    }
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        forward!("SIGTERM" => signal(SignalKind::terminate()), "SIGINT" => signal(SignalKind::interrupt()));
    }
    #[cfg(windows)]
    {
        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_logoff, ctrl_shutdown};
        forward!(
            "Ctrl-C" => ctrl_c(),
            "Ctrl-Break" => ctrl_break(),
            "console close" => ctrl_close(),
            "logoff" => ctrl_logoff(),
            "shutdown" => ctrl_shutdown(),
        );
    }
    Ok(receiver)
}
