//! Reads kubeconfig files. Only the entries in use are decoded, so no other can make a file unusable.

use std::{
    fs::File,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

/// The YAML documents of some files, each with the folder to which its paths are relative.
pub struct Files(Vec<(Value, PathBuf)>);

impl Files {
    pub fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut documents = Vec::new();
        for path in paths {
            let mut file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            let folder = path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
            let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
            for document in serde_saphyr::read_with_options::<_, Map<String, Value>>(&mut file, options) {
                let mut document = Value::Object(document.map_err(|error| bad_yaml(&error, path))?);
                normalize(&mut document);
                documents.push((document, folder.clone()));
            }
        }
        Ok(Self(documents))
    }

    pub fn current_context(&self) -> Option<&str> {
        self.0.iter().find_map(|(document, _)| document["current-context"].as_str())
    }

    /// The first `context`, `cluster` or `user` of that name, with its file's folder.
    pub fn find<T: DeserializeOwned + Default>(&self, kind: &str, name: &str) -> anyhow::Result<Option<(T, &Path)>> {
        for (document, folder) in &self.0 {
            let mut entries = document[format!("{kind}s")].as_array().into_iter().flatten();
            if let Some(entry) = entries.find(|entry| entry["name"] == name) {
                // The parser's message would quote the value, which may be a credential.
                let decoded = serde_json::from_value::<Option<T>>(entry[kind].clone())
                    .map_err(|_| anyhow!("the {kind} {name:?} has a key that is missing or of the wrong type"))?;
                return Ok(Some((decoded.unwrap_or_default(), folder)));
            }
        }
        Ok(None)
    }
}

/// Go takes a null or an empty string as absent. No setting is a number, so one stands for its digits.
fn normalize(value: &mut Value) {
    match value {
        Value::Number(number) => *value = number.to_string().into(),
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Object(fields) => fields.retain(|key, field| {
            // An extension is a plugin's own data.
            key == "extension" || {
                normalize(field);
                !field.is_null() && *field != ""
            }
        }),
        Value::Null | Value::Bool(_) | Value::String(_) => {}
    }
}

/// The parser's own message quotes the lines around the mistake.
fn bad_yaml(error: &serde_saphyr::Error, path: &Path) -> anyhow::Error {
    let place = error.location().map(|at| format!(", line {}, column {}", at.line(), at.column())).unwrap_or_default();
    anyhow!("{}{place}: bad YAML, or not a kubeconfig", path.display())
}
