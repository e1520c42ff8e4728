//! Logs on standard error, in klog's text and JSON forms.
//!
//! `debug!` shows from `-v=2` and `trace!` from `-v=5`.

mod line;
mod options;

use std::io::Write;

use tracing::{Event, Level, Metadata, Subscriber, span, subscriber::Interest};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use self::line::{Format, Line, Pairs};
pub use self::options::Options;
use self::options::Verbosity;

struct Logger {
    format: Format,
    verbosity: Verbosity,
    /// The name of the program's crate.
    program: &'static str,
}

/// The `-v` from which a level shows.
fn threshold(level: Level) -> u32 {
    match level {
        Level::TRACE => 5,
        Level::DEBUG => 2,
        _ => 0,
    }
}

impl Logger {
    fn shows(&self, metadata: &Metadata<'_>) -> bool {
        // Libraries log whole replies, which may be Secrets, so only the engine's lines and the program's pass.
        let source = metadata.target().split("::").next().unwrap_or_default();
        let is_ours = source == env!("CARGO_CRATE_NAME") || source == self.program;
        is_ours && threshold(*metadata.level()) <= self.verbosity.of(file_name(metadata))
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        self.shows(metadata)
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if self.shows(metadata) { Interest::always() } else { Interest::never() }
    }

    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut pairs = Pairs::default();
        attributes.record(&mut pairs);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(pairs);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut pairs = Pairs::default();
        for span in context.event_scope(event).into_iter().flat_map(tracing_subscriber::registry::Scope::from_root) {
            if let Some(inherited) = span.extensions().get::<Pairs>() {
                pairs.extend(inherited);
            }
        }
        event.record(&mut pairs);
        let metadata = event.metadata();
        let line = Line {
            time: jiff::Timestamp::now(),
            level: *metadata.level(),
            pid: std::process::id(),
            caller: format!("{}:{}", file_name(metadata), metadata.line().unwrap_or_default()),
            pairs,
        };
        // There is nowhere left to report that the log cannot be written.
        let _ = std::io::stderr().write_all(line.render(self.format).as_bytes());
    }
}

fn file_name<'a>(metadata: &Metadata<'a>) -> &'a str {
    metadata.file().and_then(|path| path.rsplit(['/', '\\']).next()).unwrap_or_default()
}
