//! YAML as a tree whose nodes know their place and whose scalars are the text that was typed.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{
    Error, Location, NonFiniteFloatPolicy, RenderOptions, SnippetMode, Spanned,
    UserMessageFormatter,
};

use super::node::{Content, Entry, Node};
use super::problem::{Place, Problem};

pub const MAX_BYTES: usize = 2 << 20;
const MAX_DEPTH: usize = 32;
const MAX_ALIASED_NODES: usize = 200_000;
const MAX_EXPANDED_BYTES: usize = 16 << 20;

/// Resolves anchors and merge keys.
pub fn parse(text: &str) -> Result<Node, Problem> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: MAX_EXPANDED_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED_NODES },
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        with_snippet: false,
    };
    match serde_saphyr::from_str_with_options(text, options) {
        Ok(root) => Ok(locate(root, text)),
        Err(error) => Err(explain(&error)),
    }
}

/// What copying from a web page leaves behind. The parser would blame some other place.
pub fn pasted(text: &str) -> Option<Problem> {
    text.lines().zip(1..).find_map(|(source, line)| {
        let (before, problem) = if source.starts_with("```") {
            (
                "",
                Problem::new("a Markdown code fence is not YAML").remedy("remove the line"),
            )
        } else {
            let (before, _) = source.split_once('\u{a0}')?;
            let indents = before.chars().all(|c| c == ' ' || c == '-');
            if !indents && !before.ends_with(':') {
                return None;
            }
            (
                before,
                Problem::new("this is a no-break space").remedy("replace each with a plain space"),
            )
        };
        Some(problem.at(Place {
            line,
            column: before.chars().count() + 1,
        }))
    })
}

fn explain(error: &Error) -> Problem {
    let cause = error.original_error();
    let problem = match cause {
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            Problem::new("the file is nested too deeply or expands too far").remedy(format!(
                "the limits are {MAX_DEPTH} levels, {MAX_ALIASED_NODES} nodes from aliases and {} \
                 MiB of text once they are expanded",
                MAX_EXPANDED_BYTES >> 20
            ))
        }
        Error::MultipleDocuments { .. } => Problem::new("the file has a second YAML document")
            .remedy("give each pipeline a file of its own"),
        _ => {
            let mut options = RenderOptions::new(&UserMessageFormatter);
            options.snippets = SnippetMode::Off;
            let message = cause.render_with_options(options);
            let message = message.split(" at line ").next().unwrap_or_default();
            Problem::new(format!("invalid YAML: {message}")).remedy(
                "indent with spaces, and quote a value that starts with `*`, `{` or `@` or holds `: `",
            )
        }
    };
    problem.at(error.location().map(place).unwrap_or_default())
}

fn place(location: Location) -> Place {
    Place {
        line: location.line() as usize,
        column: location.column() as usize,
    }
}

fn locate(raw: Spanned<Raw>, text: &str) -> Node {
    let content = match raw.value {
        Raw::Null => Content::Null,
        Raw::Text(value) => Content::Text(value),
        // `1.10` is not `1.1` when it is a version, nor `0x10` 16 when it is a header.
        Raw::Typed => {
            let span = raw.defined.span();
            let typed = span.byte_offset().zip(span.byte_len());
            let typed = typed.and_then(|(at, len)| text.get(at as usize..(at + len) as usize));
            Content::Text(typed.unwrap_or_default().trim().to_owned())
        }
        Raw::List(items) => Content::List(items.into_iter().map(|n| locate(n, text)).collect()),
        Raw::Map(entries) => {
            let entries = entries.into_iter().map(|(key, value)| Entry {
                key: key.value,
                place: place(key.defined),
                value: locate(value, text),
            });
            Content::Map(entries.collect())
        }
    };
    Node {
        place: place(raw.defined),
        content,
    }
}

enum Raw {
    Null,
    Text(String),
    /// What YAML takes for a number or a boolean.
    Typed,
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! visit_typed {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<Raw, E> {
            Ok(Raw::Typed)
        }
    )*};
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or a mapping")
    }

    visit_typed!(
        visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128,
        visit_f64: f64
    );

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_str<E>(self, value: &str) -> Result<Raw, E> {
        Ok(Raw::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Raw::Map)
    }
}
