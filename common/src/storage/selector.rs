//! Selectors of nodes and of other objects.

use serde::Deserialize;

use super::enums::Operator;
use crate::cluster::{StringMap, null_as_default};

/// Selects objects by their labels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct LabelSelector {
    pub match_labels: StringMap,
    pub match_expressions: Vec<Requirement>,
}

crate::tags!(LabelSelector { match_labels: 1, match_expressions: 2 });

/// The nodes from which a volume can be reached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct NodeAffinity {
    pub required: NodeSelector,
}

crate::tags!(NodeAffinity { required: 1 });

/// Selects the nodes that match any of its terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    #[serde(deserialize_with = "null_as_default")]
    pub node_selector_terms: Vec<SelectorTerm>,
}

crate::tags!(NodeSelector { node_selector_terms: 1 });

/// Selects the nodes whose labels meet all of its requirements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct SelectorTerm {
    pub match_expressions: Vec<Requirement>,
}

crate::tags!(SelectorTerm { match_expressions: 1 });

/// A condition on one label.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

crate::tags!(Requirement { key: 1, operator: 2, values: 3 });

impl Requirement {
    /// Requires the label `key` to have one of `values`.
    pub fn one_of(key: &str, values: Vec<String>) -> Self {
        Self { key: key.into(), operator: Operator::In, values }
    }

    pub(super) fn matches(&self, labels: &StringMap) -> bool {
        let value = labels.get(&self.key);
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = number(value).zip(number(self.values.first()));
        match self.operator {
            Operator::In => value.is_some_and(|value| self.values.contains(value)),
            Operator::NotIn => value.is_none_or(|value| !self.values.contains(value)),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => numbers.is_some_and(|(value, bound)| value > bound),
            Operator::Lt => numbers.is_some_and(|(value, bound)| value < bound),
            Operator::Other => false,
        }
    }
}
