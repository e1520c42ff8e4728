//! An entry that this process looks after, and its claim to a place in the Leases.

use super::format::Entry;
use crate::records::ClaimName;

/// How much an entry needs its place in the Leases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// A first call is due, or a call has been open. When the journal is full, the others give way to it.
    Open,
    /// Every call had a final answer. A successor would count it as open, so it does not outlive the term.
    Refused,
    /// It was refused, and another call is under way.
    Retrying,
    /// A call has been open, and a warning has named the volume. It stays while there is room.
    Reported,
}

pub struct Own {
    pub entry: Entry,
    pub claim_name: ClaimName,
    pub is_trusted: bool,
    /// It was taken from another process only to be marked, and no reconcile has recorded it yet.
    pub is_adopted: bool,
    pub standing: Standing,
    pub wants_storing: bool,
    /// It was last denied a place because the journal is full.
    pub lacks_room: bool,
}

impl Own {
    /// Whether the Leases need no write. Nodes come and go between retries, and a refused entry does not follow each.
    pub fn is_stored_as(&self, stored: &Entry) -> bool {
        self.entry == *stored
            || (matches!(self.standing, Standing::Refused | Standing::Retrying) && stored.stands_in_for(&self.entry))
    }

    pub fn deny_place(&mut self) {
        self.wants_storing = false;
        self.lacks_room = true;
    }

    pub fn can_give_way(&self) -> bool {
        self.wants_storing && matches!(self.standing, Standing::Refused | Standing::Reported)
    }

    /// Whether it is to be removed from its Lease. An open entry that has outgrown its Lease keeps its older form there.
    pub fn has_given_way(&self) -> bool {
        !self.wants_storing && self.standing != Standing::Open
    }
}
