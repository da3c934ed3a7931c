//! Weighted rows change their group's record, and a flush gives each changed group's new row with +1
//! and its old one with −1.
//!
//! COUNT and SUM add the weight, and the value times it. The others cannot be undone from their result
//! alone, so they also count each value in an ordered index: MIN and MAX read its next entry when
//! theirs goes, DISTINCT acts when a count leaves or reaches zero, and lists are read from it whole.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bigdecimal::BigDecimal;
use bytes::{Buf, BufMut};

use super::counted;
use super::encoding::{self, Digest, canonical, digest_of};
use super::errors;
use super::graph::AggregateStep;
use super::operator::{Emit, Operator, Unflushed};
use crate::model::{Fields, List, Numeric, Result, Row, RowBuilder, Type};
use crate::state::{Store, Table};
use crate::transform::datum::{Datum, check_size};
use crate::transform::syntax::{self, AggregateFunction as Function, Direction};

pub struct Aggregate {
    step: AggregateStep,
    /// By group: its count of rows, each call's count of values, and its row.
    records: Table,
    /// By group, call and value: the value's count, and the value.
    index: Table,
    changed: BTreeMap<Digest, Group>,
    unflushed: Unflushed,
    rows: RowBuilder,
}

struct Group {
    /// The fields of its GROUP BY values.
    values: Vec<u8>,
    /// The row that was last emitted.
    before: Option<Vec<u8>>,
    rows: i64,
    calls: Vec<Accumulator>,
}

#[derive(Default)]
struct Accumulator {
    count: i64,
    /// The result as a field, if it is known.
    result: Option<Vec<u8>>,
    /// For SUM, once it has changed.
    sum: Option<BigDecimal>,
}

/// What one row gives one call.
struct Argument<'a> {
    ty: Type,
    value: Option<&'a [u8]>,
    /// The part of its key in the index after the group and the call, if the call has an index.
    place: Option<Vec<u8>>,
}

impl Aggregate {
    pub fn new(step: AggregateStep, tables: Table) -> Self {
        Self {
            step,
            records: tables,
            index: tables.plus(1),
            changed: BTreeMap::new(),
            unflushed: Unflushed::default(),
            rows: RowBuilder::default(),
        }
    }

    /// Brings the group among the changed ones.
    fn open(&mut self, store: &mut Store, key: Digest, fields: Fields<'_>) -> Result<()> {
        let Entry::Vacant(entry) = self.changed.entry(key) else {
            return Ok(());
        };
        let (
            stored,
            AggregateStep {
                groups,
                calls,
                arguments,
            },
        ) = (store.get(&self.records.key(&[&key]))?, &self.step);
        let mut group = Group {
            values: Vec::new(),
            before: None,
            rows: 0,
            calls: calls.iter().map(|_| Accumulator::default()).collect(),
        };
        for (ty, field) in arguments.iter().zip(fields).take(*groups) {
            self.rows
                .push(field.map(|it| canonical(*ty, it)).transpose()?.as_deref());
        }
        group.values = self.rows.fields().rest().into();
        self.rows.clear();
        if let Some(mut record) = stored.as_deref() {
            group.rows = record.get_i64();
            group
                .calls
                .iter_mut()
                .for_each(|call| call.count = record.get_i64());
            for (call, field) in group
                .calls
                .iter_mut()
                .zip(Fields::over(record).skip(*groups))
            {
                call.result = field.map(Vec::from);
            }
            group.before = Some(record.into());
        }
        self.unflushed.add(
            256 + 128 * calls.len() + group.values.len() + 2 * stored.map_or(0, |it| it.len()),
        );
        entry.insert(group);
        Ok(())
    }

    /// `None` for each call that leaves the row out.
    fn arguments<'a>(&self, fields: Fields<'a>) -> Result<Vec<Option<Argument<'a>>>> {
        let mut fields = self.step.arguments[self.step.groups..]
            .iter()
            .copied()
            .zip(fields);
        let mut arguments = Vec::with_capacity(self.step.calls.len());
        for (call, _) in &self.step.calls {
            let (Some((ty, value)), Some((_, filter))) = (fields.next(), fields.next()) else {
                break;
            };
            let mut place = Vec::new();
            for (direction, (ty, key)) in call.order.iter().zip(&mut fields) {
                encoding::write(ty, key, *direction, &mut place)?;
            }
            if filter != Some(&[1]) || value.is_none() && call.function != Function::Array {
                arguments.push(None);
                continue;
            }
            match call.function {
                Function::Count | Function::Sum if !call.distinct => {}
                Function::Count | Function::Sum => {
                    encoding::write(ty, value, Direction::default(), &mut place)?;
                    place = encoding::digest(&place).into();
                }
                _ => encoding::write(ty, value, direction(call), &mut place)?,
            }
            encoding::check_length(&place)?;
            let place = Some(place).filter(|place| !place.is_empty());
            arguments.push(Some(Argument { ty, value, place }));
        }
        Ok(arguments)
    }
}

fn direction(call: &syntax::Aggregate) -> Direction {
    match call.function {
        Function::Max => Direction::DESCENDING,
        _ => Direction::default(),
    }
}

fn index_prefix(index: Table, group: &Digest, call: usize) -> Vec<u8> {
    index.key(&[group, &(call as u16).to_be_bytes()])
}

/// An entry of the index: its count, and its value.
fn indexed(mut entry: &[u8]) -> (i64, Option<&[u8]>) {
    (entry.get_i64(), (entry.get_u8() == 1).then_some(entry))
}

fn number(ty: Type, field: Option<&[u8]>) -> Result<BigDecimal> {
    Ok(match Datum::decode(ty, field)? {
        Datum::Number(number) => number.big().into_owned(),
        _ => BigDecimal::default(),
    })
}

impl Accumulator {
    fn add(
        &mut self,
        store: &mut Store,
        (call, result_type): &(syntax::Aggregate, Type),
        prefix: impl Fn() -> Vec<u8>,
        Argument { ty, value, place }: Argument<'_>,
        mut weight: i64,
    ) -> Result<()> {
        if let Some(place) = place {
            let (prefix, value) = (prefix(), value.map(|it| canonical(ty, it)).transpose()?);
            let key = [&prefix[..], &place].concat();
            let mut entry = vec![value.is_some().into()];
            if !matches!(call.function, Function::Count | Function::Sum) {
                entry.put_slice(value.as_deref().unwrap_or_default());
            }
            let before = counted::add(store, &key, &entry, weight)?;
            let count = before + weight;
            if call.distinct {
                weight = i64::from(count != 0) - i64::from(before != 0);
            }
            if let Function::Min | Function::Max = call.function {
                let order = Datum::decode(ty, value.as_deref())?
                    .compare(&Datum::decode(ty, self.result.as_deref())?);
                if count == 0 && order.is_eq() {
                    let next = store.scan(&prefix, Some(&key), 1)?.pop();
                    self.result = next.and_then(|(_, entry)| indexed(&entry).1.map(Vec::from));
                } else if self.result.is_none()
                    || order.is_gt() == direction(call).descending && order.is_ne()
                {
                    self.result = value;
                }
            } else if call.function != Function::Sum && weight != 0 {
                self.result = None;
            }
        }
        self.count += weight;
        if call.function == Function::Sum && weight != 0 {
            let sum = match &mut self.sum {
                Some(sum) => sum,
                unread => unread.insert(number(*result_type, self.result.as_deref())?),
            };
            match weight {
                1 => *sum += number(ty, value)?,
                -1 => *sum -= number(ty, value)?,
                _ => *sum += number(ty, value)? * BigDecimal::from(weight),
            }
        }
        Ok(())
    }

    fn finish(
        self,
        store: &mut Store,
        (call, ty): &(syntax::Aggregate, Type),
        prefix: impl Fn() -> Vec<u8>,
    ) -> Result<Option<Vec<u8>>> {
        let mut out = Vec::new();
        match (&call.function, self.sum, self.result) {
            (Function::Count, ..) => out.put_i64(self.count),
            _ if self.count == 0 => return Ok(None),
            (_, Some(sum), _) => Numeric::encode(&sum.normalized().to_plain_string(), &mut out)?,
            (_, _, Some(known)) => out = known,
            (function, ..) => {
                let (prefix, mut after, mut items) = (prefix(), None, RowBuilder::default());
                let mut is_first = true;
                while let page @ [.., (last, _)] = &store.scan(&prefix, after.as_deref(), 1024)?[..]
                {
                    for (count, value) in page.iter().map(|(_, entry)| indexed(entry)) {
                        for _ in 0..if call.distinct { 1 } else { count } {
                            if let Function::Text(separator) = function {
                                if !std::mem::take(&mut is_first) {
                                    out.put_slice(separator.as_bytes());
                                }
                                out.put_slice(value.unwrap_or_default());
                            } else {
                                items.push(value);
                            }
                            check_size(out.len() + items.fields().rest().len()).map_err(
                                |error| {
                                    error.at("ARRAY_AGG or LISTAGG").remedy(
                                        "keep fewer rows of each group first, with ROW_NUMBER",
                                    )
                                },
                            )?;
                        }
                    }
                    after = Some(last.clone());
                }
                if *function == Function::Array {
                    List::encode(ty.scalar, items.fields(), &mut out);
                }
            }
        }
        Ok(Some(out))
    }
}

impl Operator for Aggregate {
    fn push(
        &mut self,
        store: &mut Store,
        _: usize,
        row: &Row,
        weight: i64,
        emit: Emit<'_>,
    ) -> Result<()> {
        let mut fields = row.fields();
        let (key, _) = digest_of(&self.step.arguments[..self.step.groups], &mut fields)?;
        let arguments = match self.arguments(fields) {
            Ok(arguments) => arguments,
            Err(error) => return errors::add(store, &error, weight),
        };
        self.open(store, key, row.fields())?;
        if let Some(group) = self.changed.get_mut(&key) {
            group.rows += weight;
            let calls = group.calls.iter_mut().zip(&self.step.calls).zip(arguments);
            for (number, ((accumulator, call), argument)) in calls.enumerate() {
                let prefix = || index_prefix(self.index, &key, number);
                argument.map_or(Ok(()), |it| {
                    accumulator.add(store, call, prefix, it, weight)
                })?;
            }
        }
        match self.unflushed.is_too_much() {
            true => self.flush(store, emit),
            false => Ok(()),
        }
    }

    fn flush(&mut self, store: &mut Store, emit: Emit<'_>) -> Result<()> {
        // Without GROUP BY there is one row, even of no rows.
        let is_global = self.step.groups == 0;
        if is_global {
            let key = encoding::digest(&[]);
            if store.get(&self.records.key(&[&key]))?.is_none() {
                self.open(store, key, Fields::over(&[]))?;
            }
        }
        self.unflushed = Unflushed::default();
        for (key, group) in std::mem::take(&mut self.changed) {
            let (exists, mut record) = (is_global || group.rows != 0, Vec::new());
            record.put_i64(group.rows);
            self.rows.extend(&group.values);
            for (number, (accumulator, call)) in
                group.calls.into_iter().zip(&self.step.calls).enumerate()
            {
                record.put_i64(accumulator.count);
                let prefix = || index_prefix(self.index, &key, number);
                self.rows
                    .push(accumulator.finish(store, call, prefix)?.as_deref());
            }
            let after = self.rows.finish();
            record.put_slice(after.encoded());
            store.put(&self.records.key(&[&key]), exists.then_some(&record))?;
            let after = exists.then_some(after);
            let before = group.before.map(|row| Row::from_encoded(row.into()));
            if after != before {
                after.map_or(Ok(()), |row| emit(store, &row, 1))?;
                before.map_or(Ok(()), |row| emit(store, &row, -1))?;
            }
        }
        Ok(())
    }
}
