//! CSV files. NULL is an empty field and text is always quoted, so the two differ.

use std::fs::File;
use std::io::{BufWriter, Write};

use super::change_log::ChangeLog;
use super::disk::io_error;
use crate::model::{Result, Row, Scalar, Value};
use crate::sink::json::{write_bare, write_value};

pub fn write(log: &ChangeLog, rows: impl Iterator<Item = Result<Row>>, file: &File) -> Result<()> {
    let spelling = log.options.encoding().values;
    let mut file = BufWriter::with_capacity(256 << 10, file);
    let (mut line, mut cell) = (Vec::new(), Vec::new());
    let mut end_line = |line: &mut Vec<u8>| {
        line.pop();
        line.push(b'\n');
        let written = file.write_all(line).map_err(io_error);
        line.clear();
        written
    };
    for column in &log.columns {
        write_text(&column.name, &mut line);
        line.push(b',');
    }
    end_line(&mut line)?;
    for row in rows {
        for (column, field) in log.columns.iter().zip(row?.fields()) {
            let scalar = column.ty.scalar;
            match Value::decode(column.ty, field)? {
                Value::Null => {}
                Value::Text(text) => write_text(text, &mut line),
                // Base64 may start with `+`.
                value if column.ty.list || scalar == Scalar::Bytes => {
                    cell.clear();
                    let write = if column.ty.list {
                        write_value
                    } else {
                        write_bare
                    };
                    write(value, scalar, spelling, &mut cell)?;
                    write_text(&String::from_utf8_lossy(&cell), &mut line);
                }
                value => write_bare(value, scalar, spelling, &mut line)?,
            }
            line.push(b',');
        }
        end_line(&mut line)?;
    }
    file.flush().map_err(io_error)
}

/// Puts `'` before what a spreadsheet would run, and before `'` itself so that it can be undone.
fn write_text(text: &str, out: &mut Vec<u8>) {
    out.push(b'"');
    let formula = text
        .trim_start()
        .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if formula || text.starts_with(['\'', '\t', '\r', '\n']) {
        out.push(b'\'');
    }
    for (index, part) in text.split('"').enumerate() {
        if index > 0 {
            out.extend_from_slice(b"\"\"");
        }
        out.extend_from_slice(part.as_bytes());
    }
    out.push(b'"');
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_never_becomes_a_formula() {
        for (text, cell) in [
            ("=1+1", r#""'=1+1""#),
            (" @x", r#""' @x""#),
            ("'a", r#""''a""#),
            ("a,\"=b\"", r#""a,""=b""""#),
            ("", r#""""#),
        ] {
            let mut out = Vec::new();
            super::write_text(text, &mut out);
            assert_eq!(out, cell.as_bytes());
        }
    }
}
