//! Checks that each of our calls for a volume came from the replica that held the Lease at that time.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;

use super::crew::UPSTREAM;
use crate::{api::text, world::World};

/// The start of each Lease's name, and the ends of the calls that its holder makes.
const CALLS: [(&str, [&str; 2]); 4] = [
    ("", ["/CreateVolume", "/DeleteVolume"]),
    ("external-attacher-leader-", ["/ControllerPublishVolume", "/ControllerUnpublishVolume"]),
    ("external-resizer-", ["/ControllerExpandVolume", "/ControllerModifyVolume"]),
    ("external-snapshotter-leader-", ["/CreateSnapshot", "/DeleteSnapshot"]),
];

/// For each Lease, by the number of its transitions: when the term began, and whose it was.
#[derive(Default)]
pub struct Terms(HashMap<String, BTreeMap<u64, (SystemTime, String)>>);

impl Terms {
    pub async fn follow(&mut self, world: &World) -> Infallible {
        loop {
            for (prefix, _) in CALLS {
                let name = format!("{prefix}{}", world.driver_name().replace('.', "-"));
                let spec =
                    world.api.object("Lease", &name).get().await.ok().flatten().unwrap_or_default()["spec"].take();
                if let (Some(number), Ok(began)) =
                    (spec["leaseTransitions"].as_u64(), text(&spec["acquireTime"]).parse::<Timestamp>())
                {
                    self.0
                        .entry(prefix.into())
                        .or_default()
                        .entry(number)
                        .or_insert((began.into(), text(&spec["holderIdentity"]).into()));
                }
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    pub fn count(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub fn usurpers(&self, world: &World, hosts: &HashMap<u32, &str>) -> Vec<String> {
        let judge = |(path, at, caller): (&str, SystemTime, u32)| {
            let (prefix, _) = CALLS.into_iter().find(|(_, ends)| ends.iter().any(|end| path.ends_with(end)))?;
            let terms = self.0.get(prefix)?;
            let (number, (_, holder)) = terms.iter().rfind(|(_, (began, _))| *began <= at)?;
            let was_next_seen = terms.range(number + 1..).next().is_none_or(|(next, _)| *next == number + 1);
            let host = hosts.get(&caller).copied().unwrap_or("a stranger");
            (was_next_seen && host != holder && host != UPSTREAM)
                .then(|| format!("{host} called {path} in {holder}'s term {number}"))
        };
        world.driver.callers().into_iter().filter_map(judge).collect()
    }
}
