//! Flag values, spelled as Go spells them.

use std::{fmt::Write, num::NonZeroUsize, time::Duration};

/// A type that a flag can have.
pub trait Value {
    /// What the value is called in the help. None makes the flag a switch, which never takes the next word.
    const PLACEHOLDER: Option<&'static str>;

    /// Takes in one occurrence of the flag. Most types replace themselves; lists add to themselves.
    fn apply(&mut self, text: &str) -> Result<(), String>;

    /// Spells the value as the help shows a default.
    fn show(&self) -> String;
}

/// An upper bound. Zero or a negative number means that there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit(pub Option<NonZeroUsize>);

macro_rules! replacing_values {
    ($($type:ty: $placeholder:expr, $parse:expr, $show:expr;)*) => {$(
        impl Value for $type {
            const PLACEHOLDER: Option<&'static str> = $placeholder;
            fn apply(&mut self, text: &str) -> Result<(), String> {
                *self = $parse(text)?;
                Ok(())
            }
            fn show(&self) -> String {
                $show(self)
            }
        }
    )*};
}

replacing_values! {
    bool: None, boolean, bool::to_string;
    String: Some("string"), |text: &str| Ok::<_, String>(text.to_owned()), String::clone;
    i32: Some("int"), integer, i32::to_string;
    i64: Some("int"), integer, i64::to_string;
    usize: Some("uint"), integer, usize::to_string;
    f64: Some("float"), float, f64::to_string;
    Duration: Some("duration"), duration, show_duration;
    Limit: Some("int"), limit, |limit: &Limit| limit.0.map_or("-1".into(), |limit| limit.to_string());
}

pub(super) fn boolean(text: &str) -> Result<bool, String> {
    crate::text::parse_bool(text).ok_or_else(|| "expected true or false".into())
}

fn split_sign(text: &str) -> (bool, &str) {
    text.strip_prefix('-').map_or((false, text.strip_prefix('+').unwrap_or(text)), |rest| (true, rest))
}

fn integer<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    let (negative, unsigned) = split_sign(text);
    let unsigned = unsigned.to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)].into_iter().find_map(|(prefix, radix)| {
        let digits = unsigned.strip_prefix(prefix).filter(|digits| !digits.is_empty())?;
        Some((digits.strip_prefix('_').unwrap_or(digits), radix))
    });
    let (digits, radix) = prefixed.unwrap_or((&unsigned, 10));
    if !digits.split('_').all(|group| !group.is_empty() && group.chars().all(|c| c.is_digit(radix))) {
        return Err("expected a whole number".into());
    }
    i128::from_str_radix(&digits.replace('_', ""), radix)
        .ok()
        .and_then(|size| T::try_from(if negative { -size } else { size }).ok())
        .ok_or_else(|| "the number is out of range".into())
}

fn limit(text: &str) -> Result<Limit, String> {
    Ok(Limit(usize::try_from(integer::<i64>(text)?).ok().and_then(NonZeroUsize::new)))
}

fn float(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|number: &f64| !number.is_nan()).ok_or_else(|| "expected a number".into())
}

/// A negative duration is read as zero: Go's timers treat the two alike.
fn duration(text: &str) -> Result<Duration, String> {
    let malformed = || "expected a duration such as 500ms, 90s or 1h30m".to_owned();
    let too_long = || "the duration is over 292 years".to_owned();
    let (negative, mut rest) = split_sign(text);
    match rest {
        "0" => return Ok(Duration::ZERO),
        "" => return Err(malformed()),
        _ => {}
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0_u128;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or_else(malformed)?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let unit: u128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return Err(malformed()),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return Err(malformed());
        }
        let whole = if whole.is_empty() { 0 } else { whole.parse::<u64>().map_err(|_| too_long())? };
        let fraction = fraction.bytes().rev().fold(0, |sum, digit| (sum + u128::from(digit - b'0') * unit) / 10);
        nanos = nanos.saturating_add(u128::from(whole) * unit + fraction);
        rest = tail;
    }
    let nanos = i64::try_from(nanos).map_err(|_| too_long())?;
    Ok(if negative { Duration::ZERO } else { Duration::from_nanos(nanos.unsigned_abs()) })
}

fn show_duration(duration: &Duration) -> String {
    let mut text = String::new();
    let mut millis = duration.as_millis();
    for (unit, size) in [("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)] {
        if millis >= size {
            let _ = write!(text, "{}{unit}", millis / size);
            millis %= size;
        }
    }
    if text.is_empty() { "0".into() } else { text }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn integers_take_prefixes_signs_and_underscores() {
        for (text, number) in [("0", 0), ("-1", -1), ("+7", 7), ("010", 8), ("0X1f", 31), ("0b_11", 3), ("1_000", 1000)]
        {
            assert_eq!(integer::<i64>(text), Ok(number), "{text}");
        }
        for text in ["", "-", "08", "0x", "_1", "1_", "1__0", "1.0", " 1", "--1", "9223372036854775808"] {
            assert!(integer::<i64>(text).is_err(), "{text}");
        }
        assert!(integer::<usize>("-1").is_err());
    }

    #[test]
    fn durations_are_exact() {
        let cases = [("0", 0), ("90s", 90_000), ("1m30s", 90_000), ("1.5h", 5_400_000), (".5s", 500), ("2.s", 2000)];
        for (text, millis) in cases.into_iter().chain([("-3s", 0), ("+1000µs", 1)]) {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "1d", "s", ".s", "1.2.3s", "1s5", "1 s", "1S", "3000000h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn a_shown_duration_reads_back(millis in 0..1_000_000_000_u64) {
            let original = Duration::from_millis(millis);
            prop_assert_eq!(duration(&show_duration(&original)), Ok(original));
        }

        #[test]
        fn any_text_is_a_bounded_duration_or_an_error(text in "[-+0-9._hmsµnx]{0,30}") {
            prop_assert!(duration(&text).unwrap_or_default().as_nanos() < 1 << 63);
        }
    }
}
