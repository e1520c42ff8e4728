//! A few histories of the comparison with upstream, against its recorded ends. `docs/comparing.md` says how to record.

use outrigger_e2e::compare::{self, Makes, Recording};

use crate::prelude::*;

scenarios! {
    differs: [recorded_histories_end_no_worse_than_with_upstream @ Heavy],
}

async fn recorded_histories_end_no_worse_than_with_upstream(w: &mut World) -> Result<()> {
    let recordings = Recording::read(include_str!("samples/upstream-ends.jsonl"))?;
    let histories: Vec<_> = recordings.iter().map(Recording::history).collect::<Result<_>>()?;
    let outcomes = compare::play(w, &Makes::only(&w.binaries), &histories).await?;
    for (recording, history) in recordings.iter().zip(&histories) {
        let ours = &outcomes[&history.seed];
        let mut differences = compare::differences(history, &recording.upstream, &ours.end);
        differences.retain(|difference| difference.intended.is_none());
        assert!(differences.is_empty(), "{history}\n{differences:#?}\n{}", ours.trace);
    }
    Ok(())
}
