//! The labels and annotations of a claim that `--claim-labels` and `--claim-annotations` pass to the driver.

use anyhow::ensure;
use outrigger_common::{
    cluster::{ObjectMeta, StringMap},
    process::flags::Value,
};
use serde::{Deserialize, Serialize};

/// The limit on the keys and values that are passed for one claim. It is four times what CSI suggests for a map.
const MAX_BYTES: usize = 16 * 1024;

/// Keys of labels or annotations. One that ends in `*` stands for all that begin as it does.
#[derive(Clone, Debug, Default)]
pub struct KeyPatterns(Vec<String>);

impl Value for KeyPatterns {
    const PLACEHOLDER: Option<&'static str> = Some("KEY,...");

    fn apply(&mut self, text: &str) -> Result<(), String> {
        for pattern in text.split(',').map(str::trim).filter(|pattern| !pattern.is_empty()) {
            let stem = pattern.strip_suffix('*').unwrap_or(pattern);
            if !stem.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
                return Err(format!("{pattern:?} is not a key of a label or annotation, or the start of one and a *"));
            }
            self.0.push(pattern.into());
        }
        Ok(())
    }

    fn show(&self) -> String {
        self.0.join(",")
    }
}

impl KeyPatterns {
    fn select(&self, all: &StringMap) -> StringMap {
        let matches =
            |key: &str, pattern: &str| pattern.strip_suffix('*').map_or(key == pattern, |it| key.starts_with(it));
        let selected = all.iter().filter(|(key, _)| self.0.iter().any(|pattern| matches(key, pattern)));
        selected.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

/// The selected labels and annotations. They are kept without their prefixes, so that not even a forged journal entry
/// can make one of them a StorageClass's parameter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimMetadata {
    labels: StringMap,
    annotations: StringMap,
}

impl ClaimMetadata {
    pub fn select(claim: &ObjectMeta, labels: &KeyPatterns, annotations: &KeyPatterns) -> anyhow::Result<Self> {
        let selected =
            Self { labels: labels.select(&claim.labels), annotations: annotations.select(&claim.annotations) };
        let (mut total, mut largest) = (0, (0, ""));
        for (key, value) in selected.labels.iter().chain(&selected.annotations) {
            total += key.len() + value.len();
            largest = largest.max((key.len() + value.len(), key.as_str()));
        }
        ensure!(
            total <= MAX_BYTES,
            "the claim's labels and annotations for the driver have {total} bytes, and the limit is {MAX_BYTES}; the \
             largest is {:?}",
            largest.1
        );
        Ok(selected)
    }

    /// The parameters for `CreateVolume`. Their prefix is reserved, so no StorageClass can have one of these keys.
    pub fn parameters(&self) -> StringMap {
        let mut parameters = StringMap::new();
        for (kind, pairs) in [("label", &self.labels), ("annotation", &self.annotations)] {
            for (key, value) in pairs {
                parameters.insert(format!("csi.storage.k8s.io/pvc/{kind}/{key}"), value.clone());
            }
        }
        parameters
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(text: &str) -> Result<KeyPatterns, String> {
        let mut patterns = KeyPatterns::default();
        patterns.apply(text).map(|()| patterns)
    }

    fn pairs(pairs: &[(&str, &str)]) -> StringMap {
        pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
    }

    #[test]
    fn a_key_matches_itself_and_a_star_matches_what_follows() {
        let labels = pairs(&[("team", "a"), ("teams", "b"), ("cost.test/unit", ""), ("other", "c")]);
        let claim = ObjectMeta { annotations: labels.clone(), labels, ..ObjectMeta::default() };
        let selected =
            ClaimMetadata::select(&claim, &patterns("team, cost.test/*,").unwrap(), &patterns("oth*").unwrap());
        let expected = [
            ("csi.storage.k8s.io/pvc/label/team", "a"),
            ("csi.storage.k8s.io/pvc/label/cost.test/unit", ""),
            ("csi.storage.k8s.io/pvc/annotation/other", "c"),
        ];
        assert_eq!(selected.unwrap().parameters(), pairs(&expected));
        assert!(patterns("a*b").is_err() && patterns("a=b").is_err());
    }

    #[test]
    fn metadata_over_the_limit_is_refused_and_its_largest_key_is_named() {
        let select = |length| {
            let annotations = pairs(&[("a", ""), ("b", &"x".repeat(length))]);
            let claim = ObjectMeta { annotations, ..ObjectMeta::default() };
            ClaimMetadata::select(&claim, &KeyPatterns::default(), &patterns("*").unwrap())
        };
        assert!(select(MAX_BYTES - 2).is_ok());
        assert!(select(MAX_BYTES - 1).unwrap_err().to_string().ends_with("the largest is \"b\""));
    }
}
