//! Makes sure that the log which a stream has read carried all of its tables.

use super::stream::SubgraphStream;
use crate::model::{Error, Result};
use crate::source::{Source, WalSpan};

/// Which log is verified.
#[derive(Clone, Copy)]
pub enum Verify {
    /// That which changed some stream, so that readers do not wait for the rest.
    Changed,
    /// All that has been read, and on until now.
    All,
}

/// Asks the source about the log that these streams have read, but not yet verified.
pub async fn verify(
    source: &dyn Source,
    streams: &mut [SubgraphStream],
    which: Verify,
) -> Result<()> {
    let asked =
        (streams.iter_mut()).filter_map(|stream| Some((unverified(stream, which)?, stream)));
    let (spans, streams): (Vec<_>, Vec<_>) = asked.unzip();
    let answers = source.covers(&spans).await;
    (streams.into_iter().zip(&spans).zip(answers))
        .try_for_each(|((stream, span), covered)| take_answer(stream, span, covered))
}

pub fn unverified(stream: &SubgraphStream, which: Verify) -> Option<WalSpan> {
    let unverified = stream.state.follower()?.unverified()?;
    Some(WalSpan {
        since: unverified.from,
        until: match which {
            Verify::Changed => Some(unverified.applied_until?),
            Verify::All => None,
        },
        deployment: stream.feeds.deployment.clone(),
        tables: stream.feeds.tables(),
    })
}

fn take_answer(stream: &mut SubgraphStream, span: &WalSpan, covered: Result<bool>) -> Result<()> {
    let Some(follower) = stream.state.follower_mut() else {
        return Ok(());
    };
    let error = match covered {
        Ok(true) => {
            follower.mark_verified(span.until);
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
