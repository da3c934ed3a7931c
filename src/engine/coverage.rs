//! Makes sure that the log which a stream has read carried all of its tables.

use super::stream::SubgraphStream;
use crate::model::{Error, Result};
use crate::source::{Source, WalSpan};

/// Asks the source about the log that these streams have read, but not yet verified.
pub async fn verify(source: &dyn Source, streams: Vec<&mut SubgraphStream>) -> Result<()> {
    let asked = streams
        .into_iter()
        .filter_map(|stream| Some((unverified(stream)?, stream)));
    let (spans, streams): (Vec<_>, Vec<_>) = asked.unzip();
    let answers = source.covers(&spans).await;
    (streams.into_iter().zip(answers))
        .try_for_each(|(stream, covered)| take_answer(stream, covered))
}

fn unverified(stream: &SubgraphStream) -> Option<WalSpan> {
    Some(WalSpan {
        since: stream.state.follower()?.unverified()?.from,
        deployment: stream.feeds.deployment.clone(),
        tables: stream.feeds.tables(),
    })
}

fn take_answer(stream: &mut SubgraphStream, covered: Result<bool>) -> Result<()> {
    let Some(follower) = stream.state.follower_mut() else {
        return Ok(());
    };
    let error = match covered {
        Ok(true) => {
            follower.mark_verified();
            return Ok(());
        }
        Ok(false) => Error::transient(format!(
            "a table of {} has left the publication: it was dropped or altered, or rebuilt with no guard",
            stream.key.subgraph
        )),
        Err(error) => error,
    };
    // Changes that were written can be taken back only by dropping the sink's transaction.
    match follower.has_applied_unverified() {
        true => Err(error.in_source()),
        false => stream.tolerate::<()>(Err(error)).map(drop),
    }
}
