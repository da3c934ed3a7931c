//! Parquet files. BigInt and BigDecimal are strings unless `schema_override` says otherwise, since
//! no Parquet number holds them all.

use std::fs::File;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Compression, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type as Field;

use super::change_log::{CAUSE, ChangeLog, OP};
use super::disk::io_error;
use super::number_type::NumberType;
use crate::checkpoint::FORMAT;
use crate::model::{CHAIN_COLUMN, Column, Error, Result, Row, Scalar, Value};

/// A row group is built in memory.
const GROUP_BYTES: usize = 8 << 20;

pub fn write(log: &ChangeLog, rows: impl Iterator<Item = Result<Row>>, file: &File) -> Result<()> {
    let mut writer = open(log, file).map_err(failed)?;
    let mut chunks = Vec::from_iter(log.number_types.iter().copied().map(Chunk::new));
    let mut held = 0;
    for row in rows {
        let row = row?;
        for ((column, chunk), field) in log.columns.iter().zip(&mut chunks).zip(row.fields()) {
            let added = chunk.push(Value::decode(column.ty, field)?, column.ty.list);
            held += added.map_err(|error| log.blame(error, &row, column))?;
        }
        drop(row);
        if held >= GROUP_BYTES {
            write_group(&mut writer, &mut chunks).map_err(failed)?;
            held = 0;
        }
    }
    if held > 0 {
        write_group(&mut writer, &mut chunks).map_err(failed)?;
    }
    writer.close().map(drop).map_err(failed)
}

fn failed(error: ParquetError) -> Error {
    match error {
        ParquetError::External(cause) => match cause.downcast() {
            Ok(cause) => io_error(*cause),
            Err(cause) => Error::definite(cause.to_string()),
        },
        error => Error::definite(error.to_string()),
    }
}

fn open<'a>(
    log: &ChangeLog,
    file: &'a File,
) -> Result<SerializedFileWriter<&'a File>, ParquetError> {
    let columns = log.columns.iter().zip(&log.number_types);
    let fields = columns.map(|(column, ty)| field(column, *ty));
    let fields = fields.collect::<Result<_, _>>()?;
    let schema = Field::group_type_builder("change")
        .with_fields(fields)
        .build()?;
    let format = KeyValue::new("graphtap.format".into(), FORMAT.to_string());
    let mut properties = WriterProperties::builder()
        .set_key_value_metadata(Some(vec![format]))
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_dictionary_enabled(false);
    for repetitive in [CHAIN_COLUMN, OP, CAUSE] {
        properties = properties.set_column_dictionary_enabled(repetitive.into(), true);
    }
    SerializedFileWriter::new(file, schema.into(), properties.build().into())
}

fn natural(scalar: Scalar) -> (Physical, Option<LogicalType>) {
    match scalar {
        Scalar::Boolean => (Physical::BOOLEAN, None),
        Scalar::Int => (Physical::INT32, None),
        Scalar::Int8 => (Physical::INT64, None),
        Scalar::Timestamp => (
            Physical::INT64,
            Some(LogicalType::timestamp(true, TimeUnit::MICROS)),
        ),
        Scalar::Bytes => (Physical::BYTE_ARRAY, None),
        Scalar::BigInt | Scalar::BigDecimal | Scalar::Text => {
            (Physical::BYTE_ARRAY, Some(LogicalType::String))
        }
    }
}

fn field(column: &Column, number_type: Option<NumberType>) -> Result<Arc<Field>, ParquetError> {
    let name = if column.ty.list {
        "element"
    } else {
        &column.name
    };
    let of = |physical| Field::primitive_type_builder(name, physical);
    let leaf = match number_type {
        None => {
            let (physical, logical) = natural(column.ty.scalar);
            of(physical).with_logical_type(logical)
        }
        Some(NumberType::Int) => of(Physical::INT32),
        Some(NumberType::BigInt) => of(Physical::INT64),
        Some(NumberType::Double) => of(Physical::DOUBLE),
        Some(NumberType::Decimal { precision, scale }) => of(Physical::FIXED_LEN_BYTE_ARRAY)
            .with_length(NumberType::width(precision) as i32)
            .with_precision(precision.into())
            .with_scale(scale.into())
            .with_logical_type(Some(LogicalType::decimal(scale.into(), precision.into()))),
    };
    let leaf = leaf.build()?;
    if !column.ty.list {
        return Ok(leaf.into());
    }
    let items = Field::group_type_builder("list")
        .with_repetition(Repetition::REPEATED)
        .with_fields(vec![leaf.into()]);
    let list = Field::group_type_builder(&column.name)
        .with_repetition(Repetition::OPTIONAL)
        .with_logical_type(Some(LogicalType::List))
        .with_fields(vec![items.build()?.into()]);
    list.build().map(Arc::new)
}

fn write_group(
    writer: &mut SerializedFileWriter<&File>,
    chunks: &mut [Chunk],
) -> Result<(), ParquetError> {
    let mut group = writer.next_row_group()?;
    for chunk in chunks {
        if let Some(mut column) = group.next_column()? {
            std::mem::replace(chunk, Chunk::new(chunk.number_type)).write(column.untyped())?;
            column.close()?;
        }
    }
    group.close().map(drop)
}

/// One column of a row group.
#[derive(Default)]
struct Chunk {
    number_type: Option<NumberType>,
    /// How much of each value is there: for a list 0 is NULL, 1 empty, 2 a NULL item, 3 an item.
    definitions: Vec<i16>,
    /// For a list, 0 at its start and then 1.
    repetitions: Vec<i16>,
    /// The values, the bits of doubles, or where each ends in `bytes`.
    numbers: Vec<i64>,
    bytes: Vec<u8>,
}

impl Chunk {
    fn new(number_type: Option<NumberType>) -> Self {
        Self {
            number_type,
            ..Self::default()
        }
    }

    fn size(&self) -> usize {
        2 * (self.definitions.len() + self.repetitions.len())
            + 8 * self.numbers.len()
            + self.bytes.len()
    }

    /// Returns the bytes added.
    fn push(&mut self, value: Value<'_>, list: bool) -> Result<usize> {
        let before = self.size();
        match value {
            Value::List(items) if items.fields().next().is_some() => {
                for (index, item) in items.items().enumerate() {
                    self.repetitions.push((index > 0).into());
                    self.push_scalar(item?, 2)?;
                }
            }
            _ if list => {
                self.repetitions.push(0);
                self.definitions
                    .push(matches!(value, Value::List(_)).into());
            }
            _ => self.push_scalar(value, 0)?,
        }
        Ok(self.size() - before)
    }

    fn push_scalar(&mut self, value: Value<'_>, null_level: i16) -> Result<()> {
        if matches!(value, Value::Null | Value::List(_)) {
            self.definitions.push(null_level);
            return Ok(());
        }
        self.definitions.push(null_level + 1);
        if let Some(ty) = self.number_type {
            let mut plain = String::new();
            value.write_text(&mut plain)?;
            self.numbers.push(ty.encode(&plain, &mut self.bytes)?);
            return Ok(());
        }
        match value {
            Value::Numeric(number) => number.write_plain(&mut self.bytes),
            Value::Text(text) => self.bytes.extend_from_slice(text.as_bytes()),
            Value::Bytes(bytes) => self.bytes.extend_from_slice(bytes),
            _ => {}
        }
        self.numbers.push(match value {
            Value::Boolean(value) => value.into(),
            Value::Int(value) => value.into(),
            Value::Int8(value) | Value::Timestamp(value) => value,
            _ => self.bytes.len() as i64,
        });
        Ok(())
    }

    fn write(self, column: &mut ColumnWriter<'_>) -> Result<usize, ParquetError> {
        let definitions = Some(&self.definitions[..]);
        let repetitions = Some(&self.repetitions[..]).filter(|levels| !levels.is_empty());
        let numbers = self.numbers.iter().copied();
        let (bytes, mut start) = (Bytes::from(self.bytes), 0);
        let slices = numbers.clone().map(|end| {
            ByteArray::from(bytes.slice(std::mem::replace(&mut start, end as usize)..end as usize))
        });
        match column {
            ColumnWriter::BoolColumnWriter(column) => column.write_batch(
                &Vec::from_iter(numbers.map(|n| n != 0)),
                definitions,
                repetitions,
            ),
            ColumnWriter::Int32ColumnWriter(column) => column.write_batch(
                &Vec::from_iter(numbers.map(|n| n as i32)),
                definitions,
                repetitions,
            ),
            ColumnWriter::Int64ColumnWriter(column) => {
                column.write_batch(&self.numbers, definitions, repetitions)
            }
            ColumnWriter::DoubleColumnWriter(column) => column.write_batch(
                &Vec::from_iter(numbers.map(|bits| f64::from_bits(bits.cast_unsigned()))),
                definitions,
                repetitions,
            ),
            ColumnWriter::ByteArrayColumnWriter(column) => {
                column.write_batch(&Vec::from_iter(slices), definitions, repetitions)
            }
            ColumnWriter::FixedLenByteArrayColumnWriter(column) => column.write_batch(
                &Vec::from_iter(slices.map(Into::into)),
                definitions,
                repetitions,
            ),
            _ => Err(ParquetError::General(
                "a column has an unexpected type".into(),
            )),
        }
    }
}
