//! Release 0.1 did not record which fields a sink holds. Once their deployment is removed, only the
//! sink's columns can tell whether a new version lacks one.

use crate::checkpoint::Checkpoint;
use crate::model::Result;
use crate::plan::BoundPlan;
use crate::sink::Sink;

/// Fills in the fields of the feeds that a new version is about to replace.
pub async fn recall(sink: &mut dyn Sink, stored: &mut Checkpoint, plan: &BoundPlan) -> Result<()> {
    let Some(sink) = sink.inspect() else {
        return Ok(());
    };
    let mut held = Vec::new();
    for stream in stored.streams.iter_mut().filter(|stream| stream.serves()) {
        held.extend(
            stream
                .feeds
                .iter_mut()
                .map(|feed| (&stream.deployment, feed)),
        );
    }
    held.extend((stored.retired.iter_mut()).map(|old| (&old.deployment, &mut old.feed)));
    held.retain(|(_, feed)| feed.fields.is_empty());
    for (deployment, old) in held {
        let mut planned = plan.streams.iter().flat_map(|plan| &plan.current.mappings);
        let new = planned.find(|new| new.feed.id == old.id && new.feed.deployment != *deployment);
        if let Some(new) = new.filter(|new| !new.fields.is_empty())
            && let Some(former) = sink.former_columns(&new.feed).await?
        {
            old.fields = [&new.fields[..], &former].concat().into();
        }
    }
    Ok(())
}
