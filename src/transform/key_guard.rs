//! Stops a row whose key is spelled as one of another network could be.
//!
//! `id || '-' || _gs_chain` gives the id `a-base` on `sepolia` the key that `a` has on `base-sepolia`.
//! Hardly any subgraph has such an id, and only its rows can tell, so the key is not refused. Two rows
//! that share a key each fit both networks' templates. It is thus enough to try the rows of the network
//! with the shorter name, of which almost none fit the longer.

use regex::bytes::Regex;

use super::concatenation::Template;
use super::datum::Datum;
use super::expr::Expr;
use super::frame::Frame;
use crate::model::{Error, Result, printable};

#[derive(Clone)]
pub struct KeyGuard {
    /// Each concatenation in the key that has the network's name, and the other network's values of it.
    tests: Vec<(Expr, Regex)>,
    networks: String,
}

impl KeyGuard {
    /// `None` if no row needs to be tried. Both have a template for each of the `values`.
    pub fn new<'a>(
        values: impl Iterator<Item = &'a Expr>,
        (network, own): (&str, &[Template]),
        (other_network, other): (&str, &[Template]),
    ) -> Result<Option<Self>> {
        let known = |templates: &[Template]| templates.iter().map(Template::known).sum::<usize>();
        let are_apart = own.iter().zip(other).any(|(a, b)| a.excludes(b));
        if own.is_empty() || own.len() != other.len() || are_apart || known(own) > known(other) {
            return Ok(None);
        }
        let tests = (values.zip(other)).map(|(value, other)| Ok((value.clone(), other.regex()?)));
        Ok(Some(Self {
            tests: tests.collect::<Result<_>>()?,
            networks: printable(&format!("`{network}` could be one on `{other_network}`")),
        }))
    }

    pub fn check<'a>(&'a self, frame: &mut Frame<'a>) -> Result<()> {
        for (value, other) in &self.tests {
            let fits = match value.eval(frame)? {
                Datum::Text(text) => other.is_match(text.as_bytes()),
                Datum::Bytes(bytes) => other.is_match(&bytes),
                _ => false,
            };
            if !fits {
                return Ok(());
            }
        }
        Err(Error::definite(format!(
            "its primary key on the network {} too, so two entities could share it",
            self.networks
        ))
        .remedy("add `_gs_chain` as a column of its own, or `_gs_gid`, to the key"))
    }
}
