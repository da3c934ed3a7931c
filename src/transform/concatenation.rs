//! A concatenation in a key, as the text that is known once the network is and the gaps in between.

use regex::bytes::Regex;

use super::datum::Datum;
use super::expr::{Expr, Operation};
use super::facts::{CHAIN, ConcatKind};
use crate::model::{Error, Result};

/// Shared values can nest into exponentially many parts. Those beyond this stay whole.
const MOST_PARTS: usize = 256;

#[derive(Clone)]
pub struct Concatenation {
    pub whole: Expr,
    parts: Vec<Part>,
}

#[derive(Clone)]
enum Part {
    /// The same in all the rows of a network.
    Fixed(Box<Expr>),
    /// With the ASCII characters that it can hold, if it holds no others.
    Varying(Option<u128>),
}

impl Concatenation {
    /// Also gives the parts that vary, which may hold further ones.
    pub fn of(expr: &Expr) -> Option<(Self, Vec<&Expr>)> {
        concat_kind(expr)?;
        let (whole, parts) = (expr.clone(), Vec::new());
        let (mut this, mut varying) = (Self { whole, parts }, Vec::new());
        this.add(expr, &mut varying);
        Some((this, varying))
    }

    fn add<'a>(&mut self, expr: &'a Expr, varying: &mut Vec<&'a Expr>) {
        let expr = expr.unshared();
        let kind = concat_kind(expr).filter(|_| self.parts.len() < MOST_PARTS);
        match (kind, &expr.args[..]) {
            _ if expr.facts.is_fixed_per_feed() => {
                self.parts.push(Part::Fixed(Box::new(expr.clone())));
            }
            (Some(ConcatKind::Plain), args) => args.iter().for_each(|arg| self.add(arg, varying)),
            (Some(ConcatKind::WithSeparator), [separator, args @ ..]) => {
                // A NULL takes a separator with it, so one next to it is not certain.
                let is_there = |arg: &Expr| arg.facts.never_null || arg.facts.is_fixed_per_feed();
                for (index, arg) in args.iter().enumerate() {
                    if !is_there(arg) {
                        self.parts.push(Part::Varying(None));
                        continue;
                    }
                    if args[..index].last().is_some_and(is_there) {
                        self.add(separator, varying);
                    }
                    self.add(arg, varying);
                }
            }
            _ => {
                self.parts.push(Part::Varying(expr.facts.full_alphabet()));
                varying.push(expr);
            }
        }
    }

    pub fn has_chain(&self) -> bool {
        (self.parts.iter()).any(|part| matches!(part, Part::Fixed(it) if it.facts.reads == CHAIN))
    }

    /// `value` works out a fixed part for some network.
    pub fn template(&self, value: impl Fn(&Expr) -> Option<Datum<'static>>) -> Template {
        let mut template = Template::default();
        for part in &self.parts {
            match part {
                Part::Varying(alphabet) => template.gaps.push((*alphabet, Vec::new())),
                Part::Fixed(expr) => match value(expr) {
                    Some(Datum::Text(text)) => template.end_mut().extend(text.bytes()),
                    Some(Datum::Bytes(bytes)) => template.end_mut().extend(bytes.iter()),
                    _ => template.gaps.push((None, Vec::new())),
                },
            }
        }
        template
    }
}

fn concat_kind(expr: &Expr) -> Option<ConcatKind> {
    (expr.facts.concat).filter(|_| matches!(expr.op, Operation::Call { .. }))
}

/// The values that a concatenation can have on one network: fixed text, with gaps for the parts that
/// vary. On `base`, `_gs_chain || '-' || id` is `base-` and a gap.
#[derive(Default)]
pub struct Template {
    start: Vec<u8>,
    /// The alphabet of each, and the text that follows it.
    gaps: Vec<(Option<u128>, Vec<u8>)>,
}

impl Template {
    fn end(&self) -> &[u8] {
        self.gaps.last().map_or(&self.start, |(_, text)| text)
    }

    fn end_mut(&mut self) -> &mut Vec<u8> {
        (self.gaps.last_mut()).map_or(&mut self.start, |(_, text)| text)
    }

    /// How many bytes every value has.
    pub fn known(&self) -> usize {
        self.start.len() + self.gaps.iter().map(|(_, text)| text.len()).sum::<usize>()
    }

    /// Whether no value of one can equal a value of the other, going by how they begin and end.
    pub fn excludes(&self, other: &Self) -> bool {
        let starts = self.start.iter().zip(&other.start);
        let ends = self.end().iter().rev().zip(other.end().iter().rev());
        starts.chain(ends).any(|(a, b)| a != b)
    }

    pub fn regex(&self) -> Result<Regex> {
        let escaped = |text: &[u8]| String::from_iter(text.iter().map(|it| format!(r"\x{it:02x}")));
        let mut pattern = format!(r"(?s-u)\A{}", escaped(&self.start));
        for (alphabet, text) in &self.gaps {
            let letters = alphabet.filter(|set| *set != 0).map(|set| {
                let letters = Vec::from_iter((0..128u8).filter(|letter| set >> letter & 1 == 1));
                format!("[{}]", escaped(&letters))
            });
            pattern += &format!("{}*{}", letters.as_deref().unwrap_or("."), escaped(text));
        }
        Regex::new(&(pattern + r"\z")).map_err(|_| {
            Error::invalid("the constant text in the primary key is too long").remedy("shorten it")
        })
    }
}
