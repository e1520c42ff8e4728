//! All output. Text from objects is printed as text, so it cannot move the cursor, forge a line or reorder one.

use std::{
    fmt::{Display, Write as _},
    io::{self, BufWriter, IsTerminal, Stdout, Write},
};

use clap::builder::styling::{AnsiColor, Style};
use jiff::Timestamp;
use serde::Serialize;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();

/// What a command has found. The value is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Ok = 0,
    Problem = 1,
    Unknown = 2,
}

impl Verdict {
    /// A problem that was found stands, whatever else could not be read.
    pub fn of(has_problem: bool, is_incomplete: bool) -> Self {
        match (has_problem, is_incomplete) {
            (true, _) => Self::Problem,
            (false, true) => Self::Unknown,
            (false, false) => Self::Ok,
        }
    }
}

/// Standard output. A failed write is kept for [`Self::finish`], so that printing a line needs no error handling.
pub struct Terminal {
    stream: BufWriter<Stdout>,
    has_colour: bool,
    error: Option<io::Error>,
    pub wants_json: bool,
    /// Each printed command ends with these, so that it acts on the cluster that was read.
    pub cluster_flags: String,
}

impl Terminal {
    pub fn new(wants_json: bool) -> Self {
        let has_colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        Self { stream: BufWriter::new(io::stdout()), has_colour, error: None, wants_json, cluster_flags: String::new() }
    }

    pub fn line(&mut self, text: impl Display) {
        self.styled(PLAIN, text);
    }

    pub fn styled(&mut self, style: Style, text: impl Display) {
        let style = if self.has_colour { style } else { PLAIN };
        let written = writeln!(self.stream, "{style}{}{style:#}", escaped(text.to_string().trim_end()));
        self.keep(written);
    }

    /// Prints rows with their columns aligned. `rows` runs twice, so that a long table is never held in memory.
    pub fn table<const N: usize, R: Iterator<Item = [String; N]>>(&mut self, indent: &str, rows: impl Fn() -> R) {
        let mut widths = [0; N];
        for row in rows() {
            for (width, cell) in widths.iter_mut().zip(&row) {
                *width = escaped(cell).chars().count().min(100).max(*width);
            }
        }
        for row in rows() {
            let mut line = indent.to_owned();
            for (width, cell) in widths.iter().zip(&row) {
                let _ = write!(line, "{:width$}  ", escaped(cell));
            }
            self.line(line);
        }
    }

    pub fn json(&mut self, value: &impl Serialize) {
        let written = serde_json::to_writer_pretty(JsonEscaper(&mut self.stream), value);
        self.keep(written.map_err(io::Error::from));
        self.line("");
    }

    /// A reader that has seen enough, such as `head`, is no error.
    pub fn finish(mut self) -> io::Result<()> {
        let flushed = self.stream.flush();
        self.keep(flushed);
        self.error.filter(|error| error.kind() != io::ErrorKind::BrokenPipe).map_or(Ok(()), Err)
    }

    fn keep(&mut self, written: io::Result<()>) {
        self.error = self.error.take().or(written.err());
    }
}

/// Control characters, line separators, and the marks that change the direction of text.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// JSON has to escape only the characters below a space. This escapes the other unprintable ones too.
struct JsonEscaper<W>(W);

impl<W: Write> Write for JsonEscaper<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for c in String::from_utf8_lossy(bytes).chars() {
            if c > ' ' && is_unprintable(c) {
                write!(self.0, "\\u{:04x}", u32::from(c))?;
            } else {
                self.0.write_all(c.encode_utf8(&mut [0; 4]).as_bytes())?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Counts the objects of a long list on standard error, if that is a terminal.
pub struct Progress {
    plural: &'static str,
    count: usize,
    is_shown: bool,
}

impl Progress {
    pub fn new(plural: &'static str) -> Self {
        Self { plural, count: 0, is_shown: false }
    }

    pub fn advance(&mut self) {
        self.count += 1;
        if self.count.is_multiple_of(1000) && io::stderr().is_terminal() {
            self.is_shown = true;
            let _ = write!(io::stderr(), "\rReading {}: {}", self.plural, self.count);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = write!(io::stderr(), "\r{:60}\r", "");
        }
    }
}

/// The time from `since` to `now`, in its two largest units.
pub fn age(since: Timestamp, now: Timestamp) -> String {
    let seconds = now.duration_since(since).as_secs().max(0);
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{}s", seconds % 60),
        3600..86_400 => format!("{hours}h{}m", minutes % 60),
        _ => format!("{}d{}h", hours / 24, hours % 24),
    }
}

/// A number with its noun, such as `1 object` or `2 objects`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\nb\u{9b}\u{7f}\u{202e}é";

    #[test]
    fn no_control_character_reaches_a_line_or_json() {
        assert_eq!(escaped(HOSTILE), r"a\u{1b}[2J\r\nb\u{9b}\u{7f}\u{202e}é");
        let mut json = Vec::new();
        serde_json::to_writer(JsonEscaper(&mut json), HOSTILE).unwrap();
        let json = String::from_utf8(json).unwrap();
        assert!(!json.contains(is_unprintable), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }

    #[test]
    fn an_age_has_two_units_and_is_never_negative() {
        let ages = [-5, 59, 61, 7260, 90_000].map(|it| age(Timestamp::UNIX_EPOCH, Timestamp::from_second(it).unwrap()));
        assert_eq!(ages, ["0s", "59s", "1m1s", "2h1m", "1d1h"]);
    }
}
