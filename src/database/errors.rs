//! Which of Postgres's errors pass by themselves.

use std::error::Error as _;
use std::io;

use tokio_postgres::error::DbError;

use crate::model::{Error, printable};

pub fn classify(error: tokio_postgres::Error) -> Error {
    if let Some(server) = error.as_db_error() {
        return from_server(server);
    }
    let message = match error.source() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    };
    let io = error.source().and_then(|c| c.downcast_ref::<io::Error>());
    if io
        .and_then(io::Error::get_ref)
        .is_some_and(|c| c.is::<rustls::Error>())
    {
        Error::definite(message).remedy(
            "give the certificate of the server's authority as sslrootcert=FILE, and connect by a name that the server's certificate holds",
        )
    } else if error.is_closed() || io.is_some() {
        Error::transient(message)
    } else if message.contains("password missing") {
        Error::definite("the server asks for a password")
            .remedy("put it in the URL, or in PGPASSWORD")
    } else {
        Error::definite(message)
    }
}

fn from_server(error: &DbError) -> Error {
    let message = match error.detail() {
        Some(detail) => format!("{} ({})", error.message(), detail.replace('\n', " ")),
        None => error.message().to_owned(),
    };
    let message = printable(&message);
    let code = error.code().code();
    // Asked for its place in the log, a standby answers with a code that has many other causes.
    if code == "55000" && error.file() == Some("xlogfuncs.c") {
        return Error::transient(format!("the server is a standby: {message}"));
    }
    // Classes: lost connection, rollback, want of resources, operator's intervention, I/O.
    let passing_class = ["08", "40", "53", "57", "58"]
        .iter()
        .any(|class| code.starts_with(class));
    // A lock not granted, an object in use, a read-only standby, a session timed out.
    let passing_code = ["55P03", "55006", "25006", "25P03", "25P04"].contains(&code);
    let classified = if passing_class || passing_code {
        Error::transient(message)
    } else {
        Error::definite(message)
    };
    let remedy = match code {
        "28P01" => Some("check the user and password in the URL"),
        "28000" => Some("check the user and sslmode in the URL against the server's pg_hba.conf"),
        "3D000" => Some("check the database's name in the URL"),
        "42501" => Some("grant that to graphtap's role; docs/operations.md lists what it needs"),
        _ => error.hint(),
    };
    match remedy {
        Some(remedy) => classified.remedy(printable(remedy)),
        None => classified,
    }
}

/// A value of a result's row.
pub fn column<'a, T: tokio_postgres::types::FromSql<'a>>(
    row: &'a tokio_postgres::Row,
    index: usize,
) -> Result<T, Error> {
    row.try_get(index).map_err(classify)
}
