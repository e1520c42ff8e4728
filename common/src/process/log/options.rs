//! The logging flags.

use std::time::Duration;

use anyhow::{bail, ensure};
use tracing_subscriber::layer::SubscriberExt;

use super::{
    line::Format,
    logger::Logger,
    verbosity::{FileLevels, Level, Verbosity},
};
use crate::process::flags::Flags;

const KLOG_SWITCHES: [&str; 6] =
    ["logtostderr", "alsologtostderr", "add_dir_header", "one_output", "skip_headers", "skip_log_headers"];
const KLOG_VALUES: [&str; 5] = ["stderrthreshold", "log_dir", "log_file", "log_file_max_size", "log_backtrace_at"];

pub struct Options {
    format: String,
    verbosity: Verbosity,
    flush_frequency: Duration,
    /// A flag that upstream refuses too, because it needs a gate that nothing can turn on.
    unsupported: Option<&'static str>,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
        flags.group("Logging");
        let level = flags.get("v", Level(0), "Verbosity: 2 adds each step, 5 adds each CSI call and API request.");
        let by_file = flags.get("vmodule", FileLevels::default(), "Verbosity by source file name. Text format only.");
        let format = flags.get("logging-format", "text".to_owned(), "text or json.");

        flags.group("Accepted for compatibility");
        let flush_frequency =
            flags.without_effect("log-flush-frequency", Duration::from_secs(5), "logs are unbuffered");
        let mut unsupported = None;
        for name in ["log-text-split-stream", "log-json-split-stream"] {
            unsupported = unsupported.or(flags.get(name, false, "Must stay false.").then_some(name));
        }
        for name in ["log-text-info-buffer-size", "log-json-info-buffer-size"] {
            let size = flags.get(name, "0".to_owned(), "Must stay 0.");
            unsupported = unsupported.or(size.contains(|c| ('1'..='9').contains(&c)).then_some(name));
        }
        let because = "logs always go to standard error, in one form";
        for name in KLOG_SWITCHES {
            flags.without_effect(name, false, because);
        }
        for name in KLOG_VALUES {
            flags.without_effect(name, String::new(), because);
        }
        Self { format, verbosity: Verbosity { level, by_file }, flush_frequency, unsupported }
    }

    /// Fails for the values that [`Self::install`] refuses.
    pub fn check(&self) -> anyhow::Result<()> {
        self.checked_format().map(drop)
    }

    fn checked_format(&self) -> anyhow::Result<Format> {
        let format = match self.format.as_str() {
            "text" => Format::Text,
            "json" => Format::Json,
            other => bail!("--logging-format must be text or json, not {other:?}"),
        };
        ensure!(format == Format::Text || self.verbosity.by_file.0.is_empty(), "--vmodule needs --logging-format=text");
        ensure!(!self.flush_frequency.is_zero(), "--log-flush-frequency must be positive");
        if let Some(name) = self.unsupported {
            bail!("--{name} is not supported: logs go unbuffered to standard error");
        }
        Ok(format)
    }

    pub fn install(self, program: &'static str) -> anyhow::Result<()> {
        let logger = Logger { program, format: self.checked_format()?, verbosity: self.verbosity };
        Ok(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logger))?)
    }
}
