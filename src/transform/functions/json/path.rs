//! A JSON path, such as `lax $.fees[0]['in usd']`.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use super::document::Document;
use crate::model::{Error, Result};
use crate::transform::datum::check_size;
use crate::transform::limits::NESTING;

static START: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(?i)^\s*(?:(lax)\s+|strict\s+)?\$").ok());
static STEP: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let step = r#"(?x)^(?: \.\* | \.?\[\*\] | \.?\[(?<index>[0-9]+)\] | \.(?<bare>[^\s.\[\]()*]+)
        | \.?\['(?<single>[^'\\]*)'\] | \.?\["(?<double>[^"\\]*)"\] )"#;
    Regex::new(step).ok()
});

pub struct Path {
    /// What would be an error is an empty result.
    lax: bool,
    steps: Vec<Step>,
}

#[derive(PartialEq)]
enum Step {
    Member(String),
    Item(usize),
    Every,
}

/// Why a path gives no value.
pub enum Miss {
    Empty,
    Error(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Path {
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text.trim_end()).ok_or_else(|| {
            Error::invalid("this kind of JSON path is not supported").remedy(format!(
                "write `$`, then up to {NESTING} of `.name`, `['name']`, `[0]`, `[*]` and `.*`"
            ))
        })
    }

    fn read(text: &str) -> Option<Self> {
        let start = START.as_ref()?.captures(text)?;
        let (mut rest, mut steps) = (&text[start[0].len()..], Vec::new());
        while !rest.is_empty() && steps.len() < NESTING {
            let step = STEP.as_ref()?.captures(rest)?;
            let names = ["bare", "single", "double"].map(|group| step.name(group));
            steps.push(match (names.iter().flatten().next(), step.name("index")) {
                (Some(name), _) => Step::Member(name.as_str().into()),
                (_, Some(index)) => Step::Item(index.as_str().parse().ok()?),
                _ => Step::Every,
            });
            rest = &rest[step[0].len()..];
        }
        let lax = start.get(1).is_some();
        rest.is_empty().then_some(Self { lax, steps })
    }

    pub fn miss(&self, cause: &str) -> Miss {
        self.excuse(Error::definite(cause))
    }

    fn excuse(&self, error: Error) -> Miss {
        if self.lax { Miss::Empty } else { error.into() }
    }

    /// The JSON at the path, which is never `null`. With a `*`, it is an array of all that match.
    pub fn find<'a>(&self, text: &'a str) -> Result<Cow<'a, str>, Miss> {
        let root = Document::parse(text).map_err(|error| self.excuse(error))?;
        let first_star = self.steps.iter().position(|step| *step == Step::Every);
        let (definite, rest) = self.steps.split_at(first_star.unwrap_or(self.steps.len()));
        let mut found = None;
        walk(root, definite, &mut |value| {
            found = Some(value).filter(|value| !value.is_null());
            Ok(())
        })?;
        let found = found.ok_or_else(|| self.miss("the JSON has no value at that path"))?;
        if rest.is_empty() {
            return Ok(found.text().into());
        }
        let mut items = String::new();
        walk(found, rest, &mut |value| {
            items.extend([if items.is_empty() { "" } else { "," }, value.text()]);
            check_size(items.len())
        })?;
        Ok(format!("[{items}]").into())
    }
}

fn walk<'a>(
    value: Document<'a>,
    steps: &[Step],
    visit: &mut dyn FnMut(Document<'a>) -> Result<()>,
) -> Result<()> {
    let Some((step, rest)) = steps.split_first() else {
        return visit(value);
    };
    // Of two members with one name, the last counts.
    let (mut chosen, mut position) = (None, 0);
    value.children(|key, child| {
        match (step, key) {
            (Step::Every, _) => walk(child, rest, visit)?,
            (Step::Member(name), Some(key)) if name == key => chosen = Some(child),
            (Step::Item(index), None) if *index == position => chosen = Some(child),
            _ => {}
        }
        position += 1;
        Ok(())
    })?;
    chosen.map_or(Ok(()), |child| walk(child, rest, visit))
}
