//! Compares rows in GraphQL's JSON spelling with a deployment's tables.

use serde_json::Value;

use super::{Deployment, assert_same_rows, literal};

impl Deployment {
    /// Those rows in the form of `latest` and `history`. Any scalar may also be a string, and a
    /// list a string of JSON.
    pub fn lines_of(&self, table: &str, rows: &[Value]) -> Vec<String> {
        let source = self.table(table);
        let types = self.db.rows(&format!(
            "select attname, atttypid::regtype from pg_attribute \
             where attrelid = {}::regclass and attnum > 0 and not attisdropped",
            literal(&source)
        ));
        let mut rows = rows.to_vec();
        for row in &mut rows {
            for column in &types {
                let [Some(name), Some(ty)] = &column[..] else {
                    unreachable!()
                };
                respell(&mut row[name.trim_end_matches('$')], ty);
            }
            row["block$"] = row["block"].clone();
        }
        let block = if types
            .iter()
            .any(|column| column[0].as_deref() == Some("block$"))
        {
            ", \"block$\" as block"
        } else {
            ""
        };
        let json = literal(&Value::from(rows).to_string());
        let from =
            format!("(select *{block} from json_populate_recordset(null::{source}, {json})) t");
        self.mirrored(table, &self.db, &from)
    }

    #[track_caller]
    pub fn assert_latest_rows(&self, table: &str, rows: &[Value]) {
        assert_same_rows(
            table,
            &unpadded(self.latest(table)),
            &unpadded(self.lines_of(table, rows)),
        );
    }

    #[track_caller]
    pub fn assert_history_rows(&self, table: &str, rows: &[Value]) {
        assert_same_rows(table, &self.history(table), &self.lines_of(table, rows));
    }
}

/// An aggregate keeps the trailing zeros that GraphQL's spelling drops.
fn unpadded(lines: Vec<String>) -> Vec<String> {
    let zeros = regex::Regex::new(r"(?:(\.\d*[1-9])|\.)0+([,)])").unwrap();
    lines
        .iter()
        .map(|line| zeros.replace_all(line, "$1$2").into())
        .collect()
}

/// As Postgres reads a value of that type.
fn respell(value: &mut Value, ty: &str) {
    match (&mut *value, ty.strip_suffix("[]")) {
        (Value::Array(items), Some(item)) => {
            items.iter_mut().for_each(|value| respell(value, item))
        }
        (Value::String(json), Some(_)) => {
            *value = json.parse().unwrap();
            respell(value, ty);
        }
        (Value::String(hex), None) if ty == "bytea" => {
            *hex = format!("\\x{}", hex.strip_prefix("0x").unwrap())
        }
        (Value::String(micros), None) if ty.starts_with("timestamp") && !micros.contains(':') => {
            *micros = chrono::DateTime::from_timestamp_micros(micros.parse().unwrap())
                .unwrap()
                .to_rfc3339();
        }
        _ => {}
    }
}
