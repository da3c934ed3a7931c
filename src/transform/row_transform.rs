//! Turns a source's rows into a stream's. Columns that SQL does not touch are copied unread.

use std::fmt;
use std::sync::Arc;

use super::datum::Datum;
use super::expr::{Expr, Operation};
use super::facts::{FIELD, VOLATILE};
use super::frame::Frame;
use super::key::PrimaryKey;
use super::key_guard::KeyGuard;
use super::limits::{ITEMS, ROW_BYTES};
use super::relation::{Arm, Expansion};
use crate::model::{Error, Result, Row, RowBuilder, Scalar, printable};

#[derive(Clone)]
pub struct RowTransform(Arc<Program>);

#[derive(Clone)]
struct Program {
    fingerprint: String,
    /// In the order of the selects, so that an inner one guards those that read it.
    filters: Vec<Expr>,
    expansions: Vec<Expansion>,
    row: Vec<OutputStep>,
    key: Vec<OutputStep>,
    projects: bool,
    key_is_stable: bool,
}

#[derive(Clone)]
enum OutputStep {
    /// Adjacent columns of the input.
    Copy {
        start: usize,
        end: usize,
    },
    Compute {
        expr: Box<Expr>,
        scalar: Scalar,
        /// The column's name, if it is part of the key.
        required: Option<String>,
    },
    Null,
    /// Gives no column.
    Guard(KeyGuard),
}

impl RowTransform {
    pub(super) fn new(arm: &Arm, names: &[String], key: &PrimaryKey, fingerprint: String) -> Self {
        let row = steps(arm, names, key, false);
        let whole_input =
            matches!(row[..], [OutputStep::Copy { start: 0, end }] if Some(end) == arm.gid.field());
        Self(Arc::new(Program {
            fingerprint,
            filters: arm.filters.iter().map(unshared).collect(),
            expansions: arm.expansions.clone(),
            row,
            key: steps(arm, names, key, true),
            projects: !whole_input || !arm.expansions.is_empty(),
            key_is_stable: key.is_stable(arm),
        }))
    }

    pub(super) fn add_guard(&mut self, guard: KeyGuard) {
        let program = Arc::make_mut(&mut self.0);
        program.row.push(OutputStep::Guard(guard.clone()));
        program.key.push(OutputStep::Guard(guard));
    }

    /// For rows on their way to or from an operator, whose columns have no part in a sink's key.
    pub(super) fn keyless(arm: &Arm) -> Self {
        let (names, key) = (
            vec![String::new(); arm.columns.len()],
            PrimaryKey::default(),
        );
        Self::new(arm, &names, &key, String::new())
    }

    /// The rows that one gives, without `_gs_gid`.
    pub(super) fn apply(
        &self,
        input: &Row,
        out: &mut RowBuilder,
    ) -> Result<impl Iterator<Item = Row> + use<>> {
        let (mut one, mut several) = (None, Vec::new());
        if self.unnests() {
            several = self.unnest(input, out, &RowBuilder::finish)?;
        } else if self.matches(input)? {
            out.clear();
            self.project(input, out)?;
            one = Some(out.finish());
        }
        Ok(one.into_iter().chain(several))
    }

    /// Changes with the SQL, the filter and the key, but not with the names of streams, the layout
    /// of the SQL, or the columns that `*` stands for.
    pub fn fingerprint(&self) -> String {
        self.0.fingerprint.clone()
    }

    pub fn filters(&self) -> bool {
        !self.0.filters.is_empty()
    }

    pub fn matches(&self, input: &Row) -> Result<bool> {
        all_hold(&self.0.filters, input.encoded())
    }

    /// Whether one row can give several. Only [`Self::unnest`] can then make them.
    pub fn unnests(&self) -> bool {
        !self.0.expansions.is_empty()
    }

    /// Every row that the input gives. `finish` gets each as [`Self::project`] would leave it.
    pub fn unnest(
        &self,
        input: &Row,
        out: &mut RowBuilder,
        finish: &dyn Fn(&mut RowBuilder) -> Row,
    ) -> Result<Vec<Row>> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        let mut emit = |extended: &[u8]| {
            out.clear();
            run(&self.0.row, extended, out)?;
            let row = finish(out);
            bytes += row.encoded().len();
            rows.push(row);
            match bytes > ROW_BYTES + input.encoded().len() {
                true => Err(too_many(&format!(
                    "builds more than {} MiB",
                    ROW_BYTES >> 20
                ))),
                false => Ok(()),
            }
        };
        self.0
            .expand(0, &mut input.encoded().to_vec(), &mut 0, &mut emit)?;
        Ok(rows)
    }

    /// False when the output is the input as it is.
    pub fn projects(&self) -> bool {
        self.0.projects
    }

    /// Appends every output column but `_gs_gid`, for a row that matches.
    pub fn project(&self, input: &Row, out: &mut RowBuilder) -> Result<()> {
        run(&self.0.row, input.encoded(), out)
    }

    /// Like [`Self::project`], with NULL for the columns outside the key.
    pub fn project_key(&self, input: &Row, out: &mut RowBuilder) -> Result<()> {
        run(&self.0.key, input.encoded(), out)
    }

    /// Whether the key depends only on `id` (`vid` for history), `_gs_chain`, `_gs_gid` and
    /// constants.
    pub fn key_is_stable(&self) -> bool {
        self.0.key_is_stable
    }
}

impl Program {
    /// `row` has the fields of the UNNESTs before `level`, and `items` counts all that were seen.
    fn expand(
        &self,
        level: usize,
        row: &mut Vec<u8>,
        items: &mut usize,
        emit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (passed, next) = (self.expansions[..level].last(), self.expansions.get(level));
        let first = passed.map_or(0, |passed| passed.filters_before);
        let end = next.map_or(self.filters.len(), |next| next.filters_before);
        if !all_hold(&self.filters[first..end], row)? {
            return Ok(());
        }
        let Some(Expansion { list, .. }) = next else {
            return emit(row);
        };
        let mut fields = RowBuilder::default();
        if let Datum::List(values) = list.eval(&mut Frame::new(row))? {
            *items += values.len();
            if *items > ITEMS {
                return Err(too_many(&format!("goes through more than {ITEMS} items")));
            }
            for value in values {
                value.push(list.ty.stored().scalar, &mut fields)?;
            }
        }
        let (length, mut added) = (row.len(), RowBuilder::default());
        for (item, position) in fields.fields().zip(1i32..) {
            added.clear();
            added.push(item);
            added.push(Some(&position.to_be_bytes()));
            row.truncate(length);
            row.extend_from_slice(added.fields().rest());
            self.expand(level + 1, row, items, emit)?;
        }
        Ok(())
    }
}

fn too_many(excess: &str) -> Error {
    Error::definite(format!("UNNEST {excess} for one entity"))
        .remedy("select fewer columns, and not the array itself; or cut it with ARRAY_SLICE")
}

#[inline]
fn all_hold(filters: &[Expr], row: &[u8]) -> Result<bool> {
    let mut frame = Frame::new(row);
    for filter in filters {
        if !filter.eval(&mut frame)?.is_true() {
            return Ok(false);
        }
    }
    Ok(true)
}

impl fmt::Debug for RowTransform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RowTransform({})", self.0.fingerprint)
    }
}

/// Spares an outermost value the copy that sharing makes, unless its uses must agree.
fn unshared(expr: &Expr) -> Expr {
    match &expr.op {
        Operation::Shared(_, inner) if expr.facts.reads & VOLATILE == 0 => Expr::clone(inner),
        _ => expr.clone(),
    }
}

fn steps(arm: &Arm, names: &[String], key: &PrimaryKey, key_only: bool) -> Vec<OutputStep> {
    let mut steps = Vec::new();
    for (index, (expr, name)) in arm.columns.iter().zip(names).enumerate() {
        let in_key = key.columns.contains(&index);
        let unchecked = !in_key || expr.facts.reads & FIELD == 0;
        match (expr.field().filter(|_| unchecked), steps.last_mut()) {
            _ if key_only && !in_key => steps.push(OutputStep::Null),
            (Some(field), Some(OutputStep::Copy { end, .. })) if *end == field => *end += 1,
            (Some(start), _) => steps.push(OutputStep::Copy {
                start,
                end: start + 1,
            }),
            (None, _) => steps.push(OutputStep::Compute {
                expr: Box::new(unshared(expr)),
                scalar: expr.ty.stored().scalar,
                required: in_key.then(|| printable(name)),
            }),
        }
    }
    steps
}

fn run(steps: &[OutputStep], input: &[u8], out: &mut RowBuilder) -> Result<()> {
    let mut frame = Frame::new(input);
    for step in steps {
        match step {
            OutputStep::Copy { start, end } => {
                let fields = frame.run(*start, *end);
                frame.hold(fields.len())?;
                out.extend(fields);
            }
            OutputStep::Null => out.push(None),
            OutputStep::Guard(guard) => guard.check(&mut frame)?,
            OutputStep::Compute {
                expr,
                scalar,
                required,
            } => {
                let value = expr.eval(&mut frame)?;
                if let (Some(name), true) = (required, value.is_null()) {
                    return Err(Error::definite(format!("the key column `{name}` is NULL"))
                        .remedy(
                            "give it a value with COALESCE, or leave such rows out with WHERE",
                        ));
                }
                frame.hold(value.size())?;
                value.push(*scalar, out)?;
            }
        }
    }
    Ok(())
}
