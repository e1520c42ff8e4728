//! What histories must reach now and then, or else the rules would hold for want of a chance to break them.

macro_rules! endings {
    ($($name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Ending { $($name,)* }

        impl Ending {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

endings! {
    Conflict,

    PvForWaitingClaim,
    PvForDeletedClaim,
    PvRetainedByNewClass,
    PvByUpstreamForOurEntry,
    Orphan,
    OrphanInUsedFolder,
    OrphanOfAnotherName,
    BareOrphan,
    LeftToAnotherPv,
    DroppedAfterFinalErrors,
    GaveUp,
    WarnedOfOldRequest,
    WarnedDespitePv,
    StuckWithoutSecret,
    EntrySuperseded,
    Discarded,
    DiscardedForLaterClaim,
    Deleted,
    DeleteHeldByPv,
    DeleteHeldByAttachment,
    DeleteCalledOff,
    OrphanExpired,
    OrphanSpared,
    EndsInPv,
    EndsInWarning,

    Attached,
    Detached,
    PublishedAgain,
    UnpublishedFromFormerNode,
    DetachedWithoutCsiNode,
    DeletedPvWaitedForDetach,

    Expanded,
    ExpandedWithNodeStep,
    Modified,
    OpenModificationRepeated,

    SnapshotDeleted,
    GroupDeleted,
    ImportDeleted,
    ImportNeverWorked,
    MemberBoundAgain,
    SnapshotRetained,
    DeletionWaitedForRestore,
    GroupWaitedForRestore,
    SourceOutlivedItsDeletion,
    CutSnapshotLostItsContent,
    SidecarGaveUp,
    VolumeRestored,
}
