//! The labels and annotations of a claim that `--claim-labels` and `--claim-annotations` pass to the driver.

use anyhow::ensure;
use outrigger_common::{
    cluster::{ObjectMeta, StringMap},
    process::flags::Value,
};
use serde::{Deserialize, Serialize};

/// What CSI allows the keys and values of one map.
const MAX_BYTES: usize = 4 * 1024;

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
    pub fn select(claim: &ObjectMeta, labels: &KeyPatterns, annotations: &KeyPatterns) -> Self {
        Self { labels: labels.select(&claim.labels), annotations: annotations.select(&claim.annotations) }
    }

    /// Fails if these are among `all` parameters of a request, and those are larger than CSI allows.
    pub fn check_size(&self, all: &StringMap) -> anyhow::Result<()> {
        let bytes = |(key, value): &(&String, &String)| key.len() + value.len();
        let Some((largest, _)) = self.labels.iter().chain(&self.annotations).max_by_key(bytes) else { return Ok(()) };
        let total: usize = all.iter().map(|pair| bytes(&pair)).sum();
        ensure!(
            total <= MAX_BYTES,
            "with the claim's labels and annotations the driver's parameters have {total} bytes, and CSI allows \
             {MAX_BYTES}; the largest is {largest:?}"
        );
        Ok(())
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
        assert_eq!(selected.parameters(), pairs(&expected));
        assert!(patterns("a*b").is_err() && patterns("a=b").is_err());
    }

    #[test]
    fn metadata_may_not_take_the_parameters_past_the_limit_and_its_largest_key_is_named() {
        let check = |keys, class_bytes| {
            let claim = ObjectMeta { labels: pairs(&[("a", ""), ("b", "xx")]), ..ObjectMeta::default() };
            let selected = ClaimMetadata::select(&claim, &patterns(keys).unwrap(), &KeyPatterns::default());
            let mut all = selected.parameters();
            all.insert("x".repeat(class_bytes), String::new());
            selected.check_size(&all)
        };
        let room = MAX_BYTES - 2 * "csi.storage.k8s.io/pvc/label/a".len() - "xx".len();
        assert!(check("*", room).is_ok());
        assert!(check("*", room + 1).unwrap_err().to_string().ends_with("the largest is \"b\""));
        assert!(check("", 2 * MAX_BYTES).is_ok(), "a class alone may be larger, as with upstream");
    }
}
