//! Renders one log line. Every text is quoted, so that none can start a line of its own.

use std::fmt::{Debug, Write};

use serde_json::Value;
use tracing::{
    Level,
    field::{Field, Visit},
};

use super::verbosity::threshold;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

#[derive(Default)]
pub struct Pairs {
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Pairs {
    pub fn extend(&mut self, other: &Self) {
        for (name, value) in &other.fields {
            self.set(name, value.clone());
        }
    }

    fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        self.fields.retain(|(earlier, _)| *earlier != name);
        self.fields.push((name, value.into()));
    }
}

impl Visit for Pairs {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name => self.set(name, format!("{value:?}")),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }
}

pub struct Line {
    pub time: jiff::Timestamp,
    pub level: Level,
    pub pid: u32,
    pub caller: String,
    pub pairs: Pairs,
}

impl Line {
    pub fn render(self, format: Format) -> String {
        let Self { time, level, pid, caller, pairs } = self;
        let message = Value::from(pairs.message);
        let mut line = String::new();
        match format {
            Format::Text => {
                let letter = match level {
                    Level::ERROR => 'E',
                    Level::WARN => 'W',
                    _ => 'I',
                };
                let at = jiff::tz::Offset::UTC.to_datetime(time);
                let (month, day, micros) = (at.month(), at.day(), time.subsec_microsecond());
                let clock = format!("{:02}:{:02}:{:02}.{micros:06}", at.hour(), at.minute(), at.second());
                let _ = write!(line, "{letter}{month:02}{day:02} {clock} {pid:>7} {caller}] {message}");
                for (name, value) in pairs.fields {
                    let _ = write!(line, " {name}={value}");
                }
            }
            Format::Json => {
                let (millis, micros, caller) =
                    (time.as_millisecond(), time.subsec_microsecond() % 1000, Value::from(caller));
                let _ = write!(line, r#"{{"ts":{millis}.{micros:03},"caller":{caller},"msg":{message}"#);
                if level != Level::ERROR {
                    let _ = write!(line, r#","v":{}"#, threshold(level));
                }
                for (name, value) in pairs.fields {
                    let _ = write!(line, r#","{name}":{value}"#);
                }
                line.push('}');
            }
        }
        line + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(level: Level) -> Line {
        let pairs = Pairs { message: "Failed".into(), fields: vec![("err", "a\n\"b\"".into()), ("tries", 3.into())] };
        Line { time: "2024-01-02T03:04:05.000678Z".parse().unwrap(), level, pid: 7, caller: "f.rs:9".into(), pairs }
    }

    #[test]
    fn text_is_one_klog_line() {
        let expected = r#"W0102 03:04:05.000678       7 f.rs:9] "Failed" err="a\n\"b\"" tries=3"#;
        assert_eq!(line(Level::WARN).render(Format::Text), format!("{expected}\n"));
    }

    #[test]
    fn json_has_milliseconds_and_a_level_except_on_errors() {
        let expected = r#"{"ts":1704164645000.678,"caller":"f.rs:9","msg":"Failed","v":5,"err":"a\n\"b\"","tries":3}"#;
        assert_eq!(line(Level::TRACE).render(Format::Json), format!("{expected}\n"));
        assert!(!line(Level::ERROR).render(Format::Json).contains(r#""v""#));
    }
}
