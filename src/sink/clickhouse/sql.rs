//! Writing ClickHouse's SQL, and taking apart what the server prints of a table.

fn quote(text: &str, mark: char) -> String {
    let escaped = text
        .replace('\\', r"\\")
        .replace(mark, &format!("\\{mark}"));
    format!("{mark}{escaped}{mark}")
}

pub fn ident(name: &str) -> String {
    quote(name, '`')
}

pub fn literal(text: &str) -> String {
    quote(text, '\'')
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// Whether `sql` is this name and nothing more.
pub fn is_ident(sql: &str, name: &str) -> bool {
    sql == name || sql == ident(name)
}

/// Splits at each `separator` that is outside quotes and brackets. There is always a first part.
pub fn split<'a>(sql: &'a str, separator: &str) -> Vec<&'a str> {
    let (mut parts, mut start, mut depth, mut quote) = (Vec::new(), 0, 0, None);
    let mut chars = sql.char_indices();
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (Some(_), '\\') => drop(chars.next()),
            (Some(mark), _) => quote = (c != mark).then_some(mark),
            (None, '\'' | '`') => quote = Some(c),
            (None, '(' | '[') => depth += 1,
            (None, ')' | ']') => depth -= 1,
            _ if depth == 0 && at >= start && sql[at..].starts_with(separator) => {
                parts.push(&sql[start..at]);
                start = at + separator.len();
            }
            _ => {}
        }
    }
    parts.push(&sql[start..]);
    parts
}

pub fn has_clause(sql: &str, keyword: &str) -> bool {
    split(sql, &format!(" {keyword} ")).len() > 1
}

/// The items of the first list in brackets.
pub fn bracketed(sql: &str) -> Vec<&str> {
    let word = split(sql, " ")
        .into_iter()
        .find_map(|word| word.strip_suffix(')'));
    let inner = word.and_then(|word| word.split_once('('));
    inner.map_or(Vec::new(), |(_, inner)| split(inner, ", "))
}
