//! Which pipelines write to a topic under keys that another could write too. Its records cannot tell
//! that before the first of them, so each such pipeline says so in the topic's tag.

use std::collections::BTreeSet;
use std::fmt;

use super::settings::Settings;
use crate::model::{Result, digest};
use crate::sink::Feed;
use crate::sink::protocol::events::read_back::sharing;

/// Digests of each pipeline and of a network that it writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Claims(BTreeSet<(String, String)>);

impl Claims {
    pub fn parse<'a>(words: impl Iterator<Item = &'a str>) -> Self {
        let pairs = words.filter_map(|word| word.split_once(':'));
        Self(pairs.map(|(a, b)| (a.into(), b.into())).collect())
    }

    pub fn includes(&self, other: &Self) -> bool {
        self.0.is_superset(&other.0)
    }

    /// Whether the feed has no claim, and could write the keys of another pipeline that has.
    pub fn bars(&self, settings: &Settings, feed: &Feed) -> bool {
        let own = claim(settings, feed);
        !self.0.contains(&own) && self.0.iter().any(|other| is_rival(feed, &own, other))
    }

    /// A feed that `joins` the topic, as it does again if that was replaced, must not be barred unless
    /// `--adopt` says that the others are gone. Release 0.1 let such feeds share a topic, and they go on.
    pub fn add(&mut self, settings: &Settings, feed: &Feed, joins: bool) -> Result<()> {
        let own = claim(settings, feed);
        if joins && self.bars(settings, feed) {
            if !settings.context.adopt {
                return Err(sharing::refusal(feed));
            }
            self.0.retain(|other| !is_rival(feed, &own, other));
        }
        self.0.insert(own);
        Ok(())
    }
}

fn claim(settings: &Settings, feed: &Feed) -> (String, String) {
    let (pipeline, network) = (&settings.context.pipeline, &feed.deployment.network);
    (digest([pipeline], 12), digest([network], 6))
}

fn is_rival(feed: &Feed, own: &(String, String), other: &(String, String)) -> bool {
    other.0 != own.0 && (other.1 == own.1 || !sharing::has_chain_in_key(feed))
}

impl fmt::Display for Claims {
    /// Each is a word, with a space in front.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|(pipeline, network)| write!(f, " {pipeline}:{network}"))
    }
}
