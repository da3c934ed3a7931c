//! Expressions whose names and types are checked, and their evaluation over a row.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use sqlparser::tokenizer::Location;

use super::datum::{Args, Datum, Outcome, mistyped};
use super::facts::Facts;
use super::frame::Frame;
use super::types::SqlType;
use crate::model::{Result, Type};

pub type Kernel = Arc<dyn Fn(Args<'_>) -> Outcome + Send + Sync>;

#[derive(Clone)]
pub struct Expr {
    pub op: Operation,
    pub args: Vec<Expr>,
    /// May be wider than what `op` reads, since all numbers and all times evaluate alike.
    pub ty: SqlType,
    pub facts: Facts,
    pub depth: usize,
    pub at: Location,
}

#[derive(Clone)]
pub enum Operation {
    /// A column of the source's row, or of an operator's.
    Field(usize, Type),
    /// Encoded like a field.
    Constant(Option<Bytes>, Type),
    /// A value with several uses, worked out at most once for a row and kept in this slot. Without
    /// it, selects that read selects would take exponential time.
    Shared(usize, Arc<Expr>),
    /// AND, which `false` decides, or OR, which `true` does.
    Decided(bool),
    /// Conditions and their results in turn, then the result if none holds.
    Case,
    Coalesce,
    Compare(fn(Ordering) -> bool),
    /// Whether the first argument is among the others: constants, sorted, and none NULL.
    Among,
    Call {
        kernel: Kernel,
        /// Whether any NULL argument makes the result NULL.
        strict: bool,
        /// Where it is in the SQL, for errors.
        place: Arc<str>,
    },
}

impl Expr {
    pub fn constant(value: &Datum<'_>, ty: SqlType, at: Location) -> Result<Self> {
        let mut field = BytesMut::new();
        value.encode(ty.stored().scalar, &mut field)?;
        Ok(Self {
            op: Operation::Constant((!value.is_null()).then(|| field.freeze()), ty.stored()),
            args: Vec::new(),
            ty,
            facts: Facts::of_constant(value),
            depth: 1,
            at,
        })
    }

    pub fn of_field(index: usize, ty: SqlType, facts: Facts, at: Location) -> Self {
        Self {
            op: Operation::Field(index, ty.stored()),
            args: Vec::new(),
            ty,
            facts,
            depth: 1,
            at,
        }
    }

    /// Itself, or the value that it shares.
    pub fn unshared(&self) -> &Self {
        match &self.op {
            Operation::Shared(_, inner) => inner,
            _ => self,
        }
    }

    /// The fields that any of these read.
    pub fn fields<'a>(exprs: impl IntoIterator<Item = &'a Self>) -> BTreeSet<usize> {
        let (mut stack, mut fields) = (Vec::from_iter(exprs), BTreeSet::new());
        let mut visited = HashSet::new();
        while let Some(expr) = stack.pop() {
            match &expr.op {
                Operation::Field(index, _) => drop(fields.insert(*index)),
                Operation::Shared(_, inner) if visited.insert(Arc::as_ptr(inner)) => {
                    stack.push(inner)
                }
                _ => stack.extend(&expr.args),
            }
        }
        fields
    }

    /// The same over a row whose fields have moved. `shared` keeps shared values shared.
    pub fn moved(
        &self,
        place: &dyn Fn(usize) -> usize,
        shared: &mut HashMap<*const Self, Arc<Self>>,
    ) -> Self {
        let op = match &self.op {
            Operation::Field(index, ty) => Operation::Field(place(*index), *ty),
            Operation::Shared(slot, inner) => {
                let known = shared.get(&Arc::as_ptr(inner)).cloned();
                let moved = known.unwrap_or_else(|| Arc::new(inner.moved(place, shared)));
                shared.insert(Arc::as_ptr(inner), moved.clone());
                Operation::Shared(*slot, moved)
            }
            other => other.clone(),
        };
        Self {
            op,
            args: self
                .args
                .iter()
                .map(|arg| arg.moved(place, shared))
                .collect(),
            facts: self.facts.clone(),
            ..*self
        }
    }

    /// The value, if it is the same for every row.
    pub fn value(&self) -> Option<Datum<'_>> {
        match &self.op {
            Operation::Constant(field, ty) => Datum::decode(*ty, field.as_deref()).ok(),
            _ => None,
        }
    }

    /// The source's column, if the expression is one with its bytes unchanged.
    pub fn field(&self) -> Option<usize> {
        match self.op {
            Operation::Field(index, ty) if ty.postgres_oid() == self.ty.stored().postgres_oid() => {
                Some(index)
            }
            _ => None,
        }
    }

    /// A form that is cheap to clone and to evaluate again. `slots` counts the slots in use.
    pub fn shared(self, slots: &mut usize) -> Self {
        if matches!(
            self.op,
            Operation::Field(..) | Operation::Constant(..) | Operation::Shared(..)
        ) {
            return self;
        }
        *slots += 1;
        Self {
            args: Vec::new(),
            ty: self.ty,
            facts: self.facts.clone(),
            depth: self.depth,
            at: self.at,
            op: Operation::Shared(*slots - 1, Arc::new(self)),
        }
    }

    #[inline]
    pub fn eval<'a>(&'a self, frame: &mut Frame<'a>) -> Result<Datum<'a>> {
        match &self.op {
            Operation::Field(index, ty) => Datum::decode(*ty, frame.field(*index)),
            Operation::Constant(field, ty) => Datum::decode(*ty, field.as_deref()),
            _ => self.operate(frame),
        }
    }

    fn operate<'a>(&'a self, frame: &mut Frame<'a>) -> Result<Datum<'a>> {
        match (&self.op, &self.args[..]) {
            (Operation::Shared(slot, expr), _) => remembered(*slot, expr, frame),
            (Operation::Decided(decisive), args) => decided(*decisive, args, frame),
            (Operation::Case, args) => case(args, frame),
            (Operation::Coalesce, args) => coalesce(args, frame),
            (Operation::Compare(holds), [a, b]) => compare(*holds, a, b, frame),
            (Operation::Among, [value, sorted @ ..]) => among(value, sorted, frame),
            (
                Operation::Call {
                    kernel,
                    strict,
                    place,
                },
                args,
            ) => call(kernel, *strict, place, args, frame),
            _ => Err(mistyped()),
        }
    }
}

fn remembered<'a>(slot: usize, expr: &'a Expr, frame: &mut Frame<'a>) -> Result<Datum<'a>> {
    if let Some(value) = frame.shared(slot) {
        return Ok(value.clone());
    }
    let value = expr.eval(frame)?;
    frame.share(slot, &value)?;
    Ok(value)
}

fn decided<'a>(decisive: bool, args: &'a [Expr], frame: &mut Frame<'a>) -> Result<Datum<'a>> {
    let mut unknown = false;
    for arg in args {
        match arg.eval(frame)? {
            Datum::Boolean(value) if value == decisive => return Ok(Datum::Boolean(decisive)),
            value => unknown |= value.is_null(),
        }
    }
    Ok(if unknown {
        Datum::Null
    } else {
        Datum::Boolean(!decisive)
    })
}

fn case<'a>(args: &'a [Expr], frame: &mut Frame<'a>) -> Result<Datum<'a>> {
    let (pairs, otherwise) = args.as_chunks();
    for [condition, result] in pairs {
        if condition.eval(frame)?.is_true() {
            return result.eval(frame);
        }
    }
    coalesce(otherwise, frame)
}

fn coalesce<'a>(args: &'a [Expr], frame: &mut Frame<'a>) -> Result<Datum<'a>> {
    for arg in args {
        match arg.eval(frame)? {
            Datum::Null => {}
            value => return Ok(value),
        }
    }
    Ok(Datum::Null)
}

fn compare<'a>(
    holds: fn(Ordering) -> bool,
    a: &'a Expr,
    b: &'a Expr,
    frame: &mut Frame<'a>,
) -> Result<Datum<'a>> {
    let a = a.eval(frame)?;
    frame.hold(a.allocated())?;
    let b = b.eval(frame)?;
    frame.release(a.allocated());
    if a.is_null() || b.is_null() {
        return Ok(Datum::Null);
    }
    Ok(Datum::Boolean(holds(a.compare(&b))))
}

fn among<'a>(value: &'a Expr, sorted: &[Expr], frame: &mut Frame<'a>) -> Result<Datum<'a>> {
    let value = value.eval(frame)?;
    if value.is_null() {
        return Ok(Datum::Null);
    }
    let order = |item: &Expr| item.value().unwrap_or(Datum::Null).compare(&value);
    Ok(Datum::Boolean(sorted.binary_search_by(order).is_ok()))
}

fn call<'a>(
    kernel: &Kernel,
    strict: bool,
    place: &str,
    args: &'a [Expr],
    frame: &mut Frame<'a>,
) -> Result<Datum<'a>> {
    // The usual calls keep their arguments off the heap.
    let mut few = [const { Datum::Null }; 3];
    let mut many = Vec::new();
    let values = few.get_mut(..args.len()).unwrap_or_else(|| {
        many.resize(args.len(), Datum::Null);
        &mut many
    });
    let mut held = 0;
    for (value, arg) in values.iter_mut().zip(args) {
        *value = arg.eval(frame)?;
        let bytes = value.allocated();
        frame.hold(bytes).map_err(|error| error.at(place))?;
        held += bytes;
    }
    frame.release(held);
    if strict && values.iter().any(Datum::is_null) {
        return Ok(Datum::Null);
    }
    kernel(Args(values)).map_err(|error| error.at(place))
}
