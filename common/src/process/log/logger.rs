//! The `tracing` layer that picks the lines to show and writes them.

use std::io::Write;

use tracing::{Event, Metadata, Subscriber, span, subscriber::Interest};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::{
    line::{Format, Line, Pairs},
    verbosity::{Verbosity, threshold},
};

pub struct Logger {
    pub format: Format,
    pub verbosity: Verbosity,
    /// The name of the program's crate.
    pub program: &'static str,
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
