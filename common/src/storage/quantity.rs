//! Kubernetes quantities, read exactly: `1.5Gi` is never a float.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cluster::protobuf::{Decode, Error, Value};

/// A quantity as written. It is parsed when used, so that an absurd one fails its own object and says why.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Quantity(pub String);

impl Decode for Quantity {
    fn decode(value: Value) -> Result<Self, Error> {
        String::decode(value.field(1)?).map(Self)
    }
}

/// A resource list, of which only storage matters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct ResourceList {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Quantity>,
}

/// In protobuf a resource list is a map, and each entry is one occurrence of the field.
impl Decode for ResourceList {
    fn decode(value: Value) -> Result<Self, Error> {
        let is_storage = value.field(1)?.bytes()? == b"storage";
        Ok(Self { storage: is_storage.then(|| Quantity::decode(value.field(2)?)).transpose()? })
    }

    fn merge(&mut self, value: Value) -> Result<(), Error> {
        self.storage = Self::decode(value)?.storage.or(self.storage.take());
        Ok(())
    }
}

/// A size as CSI carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(pub i64);

/// Why a quantity is no size that CSI can carry.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the size {text:?} {problem}")]
pub struct QuantityError {
    text: String,
    problem: &'static str,
}

const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

impl Quantity {
    /// Rounds up to a whole byte.
    pub fn bytes(&self) -> Result<Bytes, QuantityError> {
        parse(&self.0).map(Bytes).map_err(|problem| QuantityError { text: self.0.clone(), problem })
    }
}

fn parse(text: &str) -> Result<i64, &'static str> {
    const MALFORMED: &str = "is not a quantity";
    const TOO_LARGE: &str = "is more than CSI can express";
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) =
        unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(MALFORMED);
    }
    let (factor, exponent) = scale(suffix).ok_or(MALFORMED)?;

    // Long multiplication from the last digit: `carry` ends as the whole part, and `rest` notes any remainder.
    let mut digits: Vec<u128> = whole.bytes().chain(fraction.bytes()).map(|digit| u128::from(digit - b'0')).collect();
    if digits.iter().all(|digit| *digit == 0) {
        return Ok(0);
    }
    if text.starts_with('-') {
        return Err("is negative");
    }
    let shift = i64::from(exponent) - i64::try_from(fraction.len()).map_err(|_| MALFORMED)?;
    let (mut carry, mut rest) = (0, false);
    for _ in shift..0 {
        let product = digits.pop().unwrap_or(0) * factor + carry;
        (carry, rest) = (product / 10, rest || !product.is_multiple_of(10));
        if digits.is_empty() && carry == 0 {
            break;
        }
    }
    let zeros = std::iter::repeat_n(0, usize::try_from(shift.min(40)).unwrap_or(0));
    let whole = digits.into_iter().chain(zeros).try_fold(0_u128, |sum, digit| sum.checked_mul(10)?.checked_add(digit));
    let total = whole.and_then(|whole| whole.checked_mul(factor)?.checked_add(carry + u128::from(rest)));
    total.and_then(|total| i64::try_from(total).ok()).ok_or(TOO_LARGE)
}

/// A suffix as a binary factor and a power of ten.
fn scale(suffix: &str) -> Option<(u128, i32)> {
    if let Some(power) = BINARY_SUFFIXES.iter().position(|binary| *binary == suffix) {
        return Some((1 << (10 * power), 0));
    }
    let decimal = [("n", -9), ("u", -6), ("m", -3), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];
    let named = decimal.into_iter().find(|(name, _)| *name == suffix).map(|(_, exponent)| exponent);
    Some((1, named.or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok())?))
}

/// Kubernetes' canonical binary form.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0"),
            // Below 1Ki Kubernetes turns to decimal suffixes.
            1000 => f.write_str("1k"),
            bytes => {
                let power = (bytes.trailing_zeros() / 10) as usize;
                write!(f, "{}{}", bytes >> (10 * power), BINARY_SUFFIXES[power])
            }
        }
    }
}

impl From<Bytes> for Quantity {
    fn from(bytes: Bytes) -> Self {
        Self(bytes.to_string())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_exact_and_round_up() {
        for (text, bytes) in [
            ("1.5Gi", 1_610_612_736),
            ("0.1Ki", 103),
            ("1e9", 1_000_000_000),
            ("1E3", 1000),
            ("1E", 1_000_000_000_000_000_000),
            ("1500m", 2),
            ("1n", 1),
            ("1e-2000000000", 1),
            ("+.5k", 500),
            ("7.", 7),
            ("-0", 0),
            ("0e99", 0),
            ("9007199254740993", 9_007_199_254_740_993),
            ("9223372036854775807", i64::MAX),
            ("1.0000000000000000000000000000000000000000000001", 2),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn bad_sizes_say_what_is_wrong() {
        for text in ["", "Gi", "1GB", "1gi", "1 Gi", "1.2.3", "1e", "1e1.5", "--1"] {
            assert_eq!(parse(text), Err("is not a quantity"), "{text}");
        }
        for text in ["8Ei", "1e19", "1e2000000000", "9223372036854775807.1"] {
            assert_eq!(parse(text), Err("is more than CSI can express"), "{text}");
        }
        assert_eq!(Quantity("-1".into()).bytes().unwrap_err().to_string(), r#"the size "-1" is negative"#);
    }

    #[test]
    fn sizes_print_as_kubernetes_prints_them() {
        let shown = [1 << 30, 2_000_000_000, 1_000_000_001, 1000, 3 << 60, 0].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["1Gi", "1953125Ki", "1000000001", "1k", "3Ei", "0"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1024))]

        #[test]
        fn a_printed_size_reads_back(bytes in 0..i64::MAX, zeros in 0..63) {
            let bytes = Bytes(bytes >> zeros << zeros);
            prop_assert_eq!(Quantity::from(bytes).bytes(), Ok(bytes));
        }

        #[test]
        fn fractions_agree_with_integer_arithmetic(millionths in 0..1_u128 << 40, power in 0..5_usize) {
            let text = format!("{}.{:06}{}", millionths / 1_000_000, millionths % 1_000_000, BINARY_SUFFIXES[power]);
            let expected = (millionths << (10 * power)).div_ceil(1_000_000);
            prop_assert_eq!(parse(&text).ok(), i64::try_from(expected).ok());
        }

        #[test]
        fn no_text_gives_a_negative_size_or_a_panic(text in "[-+0-9.eEKMGimn]{0,50}") {
            prop_assert!(parse(&text).unwrap_or(0) >= 0);
        }
    }
}
