//! The streams that a pipeline may have: each in SQL, and worked out plainly.

use std::collections::{BTreeMap, BTreeSet};

use crate::contents::Line;
use crate::subgraph::Stored;

/// The sources, each with its subgraph and its entity. The last has `start_at: latest`.
pub const SOURCES: [(&str, &str, &str); 4] = [
    ("ours", "demo", "account"),
    ("theirs", "other", "account"),
    ("transfers", "demo", "transfer"),
    ("recent", "demo", "transfer"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// No query: the table that the results must keep step with.
    Ours,
    Theirs,
    Sums,
    /// Shares the state of `Sums`.
    LargeSums,
    Pairs,
    Across,
    /// Its feed is in the other subgraph's stream.
    Back,
    /// A row for each recent transfer, whatever the joined table has.
    Alert,
    AlertAcross,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub form: Form,
    /// What an edit changes.
    pub modulus: i32,
}

impl Stream {
    pub fn name(self) -> String {
        format!("{:?}_out", self.form).to_lowercase()
    }

    /// Its key and its SQL.
    pub fn transform(self) -> (&'static str, String) {
        let m = self.modulus;
        let sums = format!(
            "select amount % {m} as k, sum(amount) as total, count(*) as n from ours group by amount % {m}"
        );
        let alert = |table| {
            format!(
                "select t.* from recent t left join (select id from {table} where amount % {m} = 0) a on a.id = t.id"
            )
        };
        let pairs = |left, right| {
            format!(
                "select a.id as l, b.id as r, a.amount + b.amount as total, b.note from {left} a join {right} b on a.amount % {m} = b.amount % {m}"
            )
        };
        match self.form {
            Form::Ours => ("id", "select id, amount from ours".into()),
            Form::Theirs => ("id", "select id, amount from theirs".into()),
            Form::Sums => ("k", sums),
            Form::LargeSums => ("k", format!("select * from ({sums}) where total > 50")),
            Form::Pairs => ("l, r", pairs("ours", "transfers")),
            Form::Across => ("l, r", pairs("ours", "theirs")),
            Form::Back => ("l, r", pairs("theirs", "ours")),
            Form::Alert => ("id", alert("ours")),
            Form::AlertAcross => ("id", alert("theirs")),
        }
    }

    /// Those that decide its rows, as indexes into [`SOURCES`].
    pub fn sources(self) -> &'static [usize] {
        match self.form {
            Form::Ours | Form::Sums | Form::LargeSums => &[0],
            Form::Theirs => &[1],
            Form::Pairs => &[0, 2],
            Form::Across => &[0, 1],
            Form::Back => &[1, 0],
            Form::Alert | Form::AlertAcross => &[3],
        }
    }

    /// `tables` has the rows of each of its sources. Columns that are always NULL are left out.
    pub fn rows(self, tables: &[&[Stored]]) -> BTreeSet<Line> {
        let line = |values: &[i64]| Vec::from_iter(values.iter().map(i64::to_string));
        let (first, m) = (tables[0].iter(), self.modulus);
        match self.form {
            Form::Ours | Form::Theirs => first
                .map(|it| line(&[it.id.into(), it.value.into()]))
                .collect(),
            Form::Sums | Form::LargeSums => {
                let mut groups = BTreeMap::<i32, [i64; 2]>::new();
                for row in first {
                    let [total, count] = groups.entry(row.value % m).or_default();
                    (*total, *count) = (*total + i64::from(row.value), *count + 1);
                }
                groups.retain(|_, [total, _]| self.form == Form::Sums || *total > 50);
                let groups = groups.into_iter();
                (groups.map(|(k, [total, count])| line(&[k.into(), total, count]))).collect()
            }
            Form::Pairs | Form::Across | Form::Back => first
                .flat_map(|a| tables[1].iter().map(move |b| (a, b)))
                .filter(|(a, b)| a.value % m == b.value % m)
                .map(|(a, b)| line(&[a.id.into(), b.id.into(), (a.value + b.value).into()]))
                .collect(),
            Form::Alert | Form::AlertAcross => first
                .map(|it| line(&[it.vid, it.lower.into(), it.id.into(), it.value.into()]))
                .collect(),
        }
    }
}
