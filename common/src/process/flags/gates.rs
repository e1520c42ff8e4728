//! `--feature-gates`.

use std::{collections::BTreeMap, fmt::Write};

use super::{
    Flags, Value,
    error::{Error, did_you_mean, nearest},
    values::boolean,
};

const FLAG: &str = "feature-gates";

/// Gates that older sidecars knew.
const RETIRED: &str = "HonorPVReclaimPolicy";

/// Upstream links the API server's libraries, so it takes their gates too and does nothing with them.
const FOREIGN: &str = "APIResponseCompression APIServerIdentity APIServerTracing APIServerWebhookAuthenticationToken \
    APIServingWithRoutine AggregatedDiscoveryRemoveBetaType AllowParsingUserUIDFromCertAuth \
    AllowUnsafeMalformedObjectDeletion AnonymousAuthConfigurableEndpoints AuthorizeWithSelectors BtreeWatchCache \
    CBORServingAndStorage ConcurrentWatchObjectDecode ConsistentListFromCache \
    ConsistentListFromCacheSkipTimeoutFallback ConstrainedImpersonation CoordinatedLeaderElection \
    DeclarativeValidation DeclarativeValidationBeta DeclarativeValidationTakeover DetectCacheInconsistency \
    EtcdRangeStream ExcludeAdmissionWebhookVirtualResources KMSv1 ListFromCacheSnapshot \
    ManifestBasedAdmissionControlConfig MutatingAdmissionPolicy OpenAPIEnums RemoteRequestHeaderUID \
    ResilientWatchCacheInitialization RetryGenerateName SeparateCacheWatchRPC ShardedListAndWatch \
    SizeBasedListCostEstimate StorageVersionAPI StorageVersionHash StreamingCollectionEncodingToJSON \
    StreamingCollectionEncodingToProtobuf StructuredAuthenticationConfiguration \
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthenticationConfigurationJWKSMetrics \
    TokenRequestServiceAccountUIDValidation UnauthenticatedHTTP2DOSMitigation UnknownVersionInteroperabilityProxy \
    WatchCacheInitializationPostStartHook WatchList WatchListCompression WebhookRoundTripLoadBalancing";

/// A feature gate that a program knows.
#[derive(Clone, Copy)]
pub struct Gate {
    name: &'static str,
    is_on_by_default: bool,
    /// `AllAlpha` or `AllBeta`, which sets every gate of its stage that is not given by name.
    group: Option<&'static str>,
    help: &'static str,
}

impl Gate {
    /// Declares a gate that is on by default.
    pub const fn stable(name: &'static str, help: &'static str) -> Self {
        Self { name, is_on_by_default: true, group: None, help }
    }

    /// Declares a gate that is on by default, unless `AllBeta` is off.
    pub const fn beta(name: &'static str, help: &'static str) -> Self {
        Self { name, is_on_by_default: true, group: Some("AllBeta"), help }
    }

    /// Declares a gate that is off by default, unless `AllAlpha` is on.
    pub const fn alpha(name: &'static str, help: &'static str) -> Self {
        Self { name, is_on_by_default: false, group: Some("AllAlpha"), help }
    }

    /// The same gate, but off unless it or its stage is switched on.
    #[must_use]
    pub const fn off_by_default(self) -> Self {
        Self { is_on_by_default: false, ..self }
    }
}

/// The values that `--feature-gates` gave.
#[derive(Default)]
pub struct Gates(BTreeMap<String, bool>);

impl Gates {
    /// Defines `--feature-gates`. A gate that neither the program nor upstream's libraries know is an error.
    pub fn read(flags: &mut Flags, known: &[Gate]) -> Self {
        let mut help = "Switches for features. May be repeated.".to_owned();
        for gate in known {
            let _ = write!(help, "\n{} (default {}): {}", gate.name, gate.is_on_by_default, gate.help);
        }
        let gates = flags.get(FLAG, Self::default(), &help);
        let names = || known.iter().map(|gate| gate.name).chain(["AllAlpha", "AllBeta"]);
        for name in gates.0.keys().filter(|name| !names().any(|known| known == *name)) {
            if RETIRED.split(' ').any(|retired| retired == name) {
                flags.warn(format!("Feature gate {name} is retired and has no effect: its behaviour is always on"));
            } else if FOREIGN.split(' ').any(|foreign| foreign == name) {
                flags.warn(format!("Feature gate {name} belongs to the API server and has no effect"));
            } else {
                let suggestion = nearest(name, names().chain(RETIRED.split(' ')));
                let reason = format!("unknown feature gate{}", did_you_mean("", suggestion.as_deref()));
                flags.error.get_or_insert(Error::BadValue { name: FLAG, value: name.clone(), reason });
            }
        }
        gates
    }

    /// Tells whether the gate is on, by the command line or by default.
    pub fn is_on(&self, gate: Gate) -> bool {
        self.given(gate).or_else(|| self.0.get(gate.group?).copied()).unwrap_or(gate.is_on_by_default)
    }

    /// Returns the value that the command line gave for this gate by name, if any.
    pub fn given(&self, gate: Gate) -> Option<bool> {
        self.0.get(gate.name).copied()
    }
}

impl Value for Gates {
    const PLACEHOLDER: Option<&'static str> = Some("Name=bool,...");

    fn apply(&mut self, text: &str) -> Result<(), String> {
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (name, on) = item.split_once('=').ok_or_else(|| format!("{item} lacks =true or =false"))?;
            self.0.insert(name.trim().into(), boolean(on.trim()).map_err(|reason| format!("{name}: {reason}"))?);
        }
        Ok(())
    }

    fn show(&self) -> String {
        String::new()
    }
}
