//! A file that a person may have saved, read as JSON values. No error quotes it, because it holds secrets.

use anyhow::{Context, anyhow, bail};
use serde_json::{Map, Value};
use yaml_rust2::{Yaml, YamlLoader};

/// The documents of a YAML or JSON file in UTF-8 or, as PowerShell writes it, UTF-16.
pub fn documents(bytes: &[u8]) -> anyhow::Result<Vec<Value>> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8(bytes.into()).ok(),
    };
    let text = text.context("it is neither UTF-8 nor UTF-16")?;
    let text = text.trim_start_matches('\u{feff}');
    if let Ok(document) = serde_json::from_str(text) {
        return Ok(vec![document]);
    }
    let parsed = YamlLoader::load_from_str(text).map_err(|error| {
        let (place, is_repeat) = (error.marker(), error.info().contains("duplicated key"));
        let cause = if is_repeat { "a key is given twice" } else { error.info() };
        anyhow!("line {}, column {}: {cause}", place.line(), place.col() + 1)
    })?;
    Ok(parsed.into_iter().map(to_json).collect())
}

fn to_json(yaml: Yaml) -> Value {
    match yaml {
        Yaml::String(text) | Yaml::Real(text) => text.into(),
        Yaml::Integer(number) => number.into(),
        Yaml::Boolean(truth) => truth.into(),
        Yaml::Array(items) => items.into_iter().map(to_json).collect(),
        Yaml::Hash(pairs) => {
            let mut fields: Map<_, _> =
                pairs.into_iter().filter_map(|(key, value)| Some((key.into_string()?, to_json(value)))).collect();
            if let Some(Value::Object(mut inherited)) = fields.remove("<<") {
                inherited.append(&mut fields);
                fields = inherited;
            }
            fields.into()
        }
        Yaml::Alias(_) | Yaml::Null | Yaml::BadValue => Value::Null,
    }
}

/// Typed reading of a mapping. What is null or empty counts as absent.
pub trait Fields {
    fn text(&self, key: &str) -> anyhow::Result<Option<String>>;
    fn is_on(&self, key: &str) -> anyhow::Result<bool>;
    fn list(&self, key: &str) -> anyhow::Result<&[Value]>;
    fn texts(&self, key: &str) -> anyhow::Result<Vec<String>>;
    fn mapping(&self, key: &str) -> anyhow::Result<&Value>;
}

impl Fields for Value {
    fn text(&self, key: &str) -> anyhow::Result<Option<String>> {
        Ok(Some(scalar(&self[key], key)?).filter(|text| !text.is_empty()))
    }

    fn is_on(&self, key: &str) -> anyhow::Result<bool> {
        match scalar(&self[key], key)?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" | "" => Ok(false),
            _ => bail!("{key} must be true or false"),
        }
    }

    fn list(&self, key: &str) -> anyhow::Result<&[Value]> {
        match &self[key] {
            Self::Null => Ok(&[]),
            Self::Array(items) => Ok(items),
            _ => bail!("{key} must be a list"),
        }
    }

    fn texts(&self, key: &str) -> anyhow::Result<Vec<String>> {
        self.list(key)?.iter().map(|item| scalar(item, key)).collect()
    }

    fn mapping(&self, key: &str) -> anyhow::Result<&Value> {
        Some(&self[key]).filter(|it| it.is_null() || it.is_object()).with_context(|| format!("{key} must be a mapping"))
    }
}

fn scalar(value: &Value, key: &str) -> anyhow::Result<String> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Array(_) | Value::Object(_) => bail!("{key} must be text"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let plain = "a:\n  b: [é, 1]\n";
        let wide = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect();
        for saved in [
            plain.into(),
            format!("\u{feff}---\n# note\n{plain}").replace('\n', "\r\n").into(),
            "{\n\t\"a\": {\"b\": [\"é\", 1]}\n}".into(),
            "a:\n  <<: {b: old}\n  b: [é, 1]".into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
        ] as [Vec<u8>; 6]
        {
            assert_eq!(documents(&saved).unwrap(), [json!({"a": {"b": ["é", 1]}})]);
        }
    }

    #[test]
    fn an_error_gives_the_place_and_not_the_content() {
        for text in ["a: 1\ntoken: hunter2: x", "hunter2: 1\nhunter2: 2", "a: 1\ntoken: \"hunter2"] {
            let error = documents(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with("line 2") && !error.contains("hunter2"), "{error}");
        }
    }
}
