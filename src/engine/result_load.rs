//! Takes the results of queries through their loads, which read the state and not the source.

use super::queries::ResultLoadStep;
use super::replica::Replica;
use super::writer::Uncommitted;
use crate::model::Result;
use crate::sink::Flush;

/// Takes the next step in the load of a query's result. Returns whether there may be more to do.
pub async fn copy_result(replica: &mut Replica) -> Result<bool> {
    if !replica.writer.sink.has_queries() {
        return Ok(false);
    }
    for stream in replica.streams.running.iter_mut().filter(|it| !it.serves()) {
        let awaited = replica
            .writer
            .sink
            .query_loads()
            .awaited(&stream.feeds.sink_feeds());
        if std::mem::replace(&mut stream.awaits_input, awaited.is_some()) && awaited.is_none() {
            stream.waiting = None;
        }
        if let Some(subgraph) = awaited {
            stream.wait(format!(
                "waiting for {subgraph} to be loaded, which one of its queries reads"
            ));
        }
    }
    let Some(step) = replica.writer.sink.query_loads().next_step() else {
        let has_garbage = replica.writer.sink.has_garbage();
        if has_garbage {
            replica.writer.sink.collect_garbage()?;
            replica.writer.changed(Uncommitted::Load);
        }
        return Ok(has_garbage);
    };
    // As for a table's load, no crash may repeat a step after the writes of the next.
    // A chunk must be of rows that a crash will not take back, or it could leave one behind.
    let is_final = step != ResultLoadStep::Chunk || replica.writer.sink.has_changes_at_risk();
    let flush = if is_final { Flush::Final } else { Flush::Quick };
    if is_final || replica.writer.uncommitted > Uncommitted::Lsn {
        replica.commit(flush).await?;
    }
    // That commit may have ended a load.
    if replica.writer.sink.take_step(step).await? {
        replica.writer.changed(Uncommitted::Load);
    }
    if step != ResultLoadStep::Chunk {
        replica.commit(flush).await?;
        replica.check_soon();
    }
    Ok(true)
}
