//! A sample as tables for a terminal. Columns that do not fit go on in another table below.

use chrono::{DateTime, SecondsFormat};

use super::sample::Sample;
use crate::cli::output::{self, WIDTH, clip, count};
use crate::model::{Result, Row, Shape, Type, Value, printable};

/// A 32-byte hash just fits.
const WIDEST_CELL: usize = 66;

/// Without a sample, only the columns.
pub fn describe(title: &str, shape: &Shape, sample: Option<&Sample>) -> Result<String> {
    let key = shape.key.iter().filter_map(|key| shape.columns.get(*key));
    let key = Vec::from_iter(key.map(|column| &*column.name)).join(", ");
    let origin = match sample.map(|sample| (sample.rows.len(), &sample.blocks[..])) {
        None => String::new(),
        Some((_, [])) => "; its subgraph has no blocks yet".into(),
        Some((rows, blocks)) => {
            let blocks = blocks
                .iter()
                .map(|(subgraph, block)| format!("{subgraph} at block {block}"));
            let blocks = output::some_of(&Vec::from_iter(blocks), 2);
            format!("; {} of {blocks}", count(rows, "row"))
        }
    };
    let mut text = output::wrap("", &format!("{title}: key {key}{origin}"));

    let rows = sample.map_or(&[][..], |sample| &sample.rows);
    let numbers = (1..=rows.len()).map(|number| number.to_string());
    let numbers = Vec::from_iter([String::new(), String::new()].into_iter().chain(numbers));
    let mut table = vec![numbers.clone()];
    for (index, column) in shape.columns.iter().enumerate() {
        let mut cells = vec![column.name.clone(), column.ty.to_string()];
        for row in rows {
            cells.push(cell(column.ty, row, index)?);
        }
        let shown = |cell: &String| clip(&printable(cell), WIDEST_CELL);
        let cells = Vec::from_iter(cells.iter().map(shown));
        let width: usize = table.iter().map(|cells| output::width(cells) + 2).sum();
        if width + output::width(&cells) > WIDTH {
            text += &format!("\n{}", output::align(&table));
            table = vec![numbers.clone()];
        }
        table.push(cells);
    }
    Ok(format!("{text}\n{}\n", output::align(&table)))
}

fn cell(ty: Type, row: &Row, index: usize) -> Result<String> {
    let (value, mut text) = (Value::decode(ty, row.field(index))?, String::new());
    match value {
        Value::Null => text += "NULL",
        Value::Timestamp(micros) if let Some(time) = DateTime::from_timestamp_micros(micros) => {
            text = time.to_rfc3339_opts(SecondsFormat::AutoSi, true);
        }
        _ => value.write_text(&mut text)?,
    }
    Ok(text)
}
