//! Fills in what an address leaves out, from where libpq finds it: the service file, then the
//! environment, then files in the home folder.

use std::fs;
use std::path::{Path, PathBuf};

use super::conninfo::{Keys, unusable};
use crate::model::{Result, printable};

/// Where Linux distributions, and Postgres's own build, put the server's socket.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

const VARIABLES: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("gssencmode", "PGGSSENCMODE"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
];

/// In `~/.postgresql`.
const FILES: [(&str, &str); 4] = [
    ("sslrootcert", "root.crt"),
    ("sslcrl", "root.crl"),
    ("sslcert", "postgresql.crt"),
    ("sslkey", "postgresql.key"),
];

/// Whose address it is. graphtap usually runs in graph-node's environment, whose variables and
/// files describe the source, so a sink takes nothing from them but a user and a password.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Source,
    Sink,
}

pub fn fill(keys: &mut Keys, purpose: Purpose) -> Result<()> {
    let is_source = purpose == Purpose::Source;
    let service = keys.remove("service");
    if let Some(service) = service.or_else(|| variable("PGSERVICE").filter(|_| is_source)) {
        for (key, value) in service_keys(&service)? {
            keys.entry(key).or_insert(value);
        }
    }
    let names_authority = keys.contains_key("sslrootcert");
    let mut default = |key: &str, value: Option<String>| {
        if let Some(value) = value {
            keys.entry(key.into()).or_insert(value);
        }
    };
    for (key, name) in VARIABLES {
        if is_source || ["user", "password", "passfile"].contains(key) {
            default(key, variable(name));
        }
    }
    for (key, name) in FILES.into_iter().filter(|_| is_source) {
        let path = in_home(&format!(".postgresql/{name}"));
        default(key, path.filter(|path| Path::new(path).exists()));
    }
    default("passfile", in_home(".pgpass"));
    default("user", whoami::username().ok());
    // Whoever names an authority means it to be used.
    default("sslmode", names_authority.then(|| "require".into()));
    Ok(())
}

/// The host of an address that names none.
pub fn host(port: u16, purpose: Purpose) -> &'static str {
    let mut folders = SOCKET_FOLDERS.into_iter();
    let listens = |folder: &&str| purpose == Purpose::Source && socket_path(folder, port).exists();
    folders.find(listens).unwrap_or("localhost")
}

pub fn socket_path(folder: &str, port: u16) -> PathBuf {
    format!("{folder}/.s.PGSQL.{port}").into()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn in_home(name: &str) -> Option<String> {
    Some(std::env::home_dir()?.join(name).to_str()?.to_owned())
}

fn service_keys(service: &str) -> Result<Keys> {
    let own = variable("PGSERVICEFILE").or_else(|| in_home(".pg_service.conf"));
    let folder = variable("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".into());
    let heading = format!("[{service}]");
    for path in own.into_iter().chain([format!("{folder}/pg_service.conf")]) {
        let text = fs::read_to_string(&path).unwrap_or_default();
        let mut lines = text.lines().map(str::trim);
        if !lines.any(|line| line.starts_with(&heading)) {
            continue;
        }
        let section = lines.take_while(|line| !line.starts_with('['));
        return (section.filter(|line| !line.is_empty() && !line.starts_with('#')))
            .map(|line| match line.split_once('=') {
                Some((key, value)) => Ok((key.trim().into(), value.trim().into())),
                None => {
                    Err(unusable("a line of its service is not key=value").at(printable(&path)))
                }
            })
            .collect();
    }
    let cause = format!(
        "no readable file defines the service `{}`",
        printable(service)
    );
    Err(unusable(&cause).remedy("set PGSERVICEFILE to the file that does"))
}

/// The password that the text of a password file has for a host, port, database and user.
pub fn password(file: &str, wanted: [&str; 4]) -> Option<String> {
    let is_local = SOCKET_FOLDERS.contains(&wanted[0]);
    let lines = file.lines().filter(|line| !line.starts_with('#'));
    lines.map(split_at_colons).find_map(|fields| {
        let matches = |index: usize| {
            let field = fields[index].as_str();
            field == "*" || field == wanted[index] || index == 0 && is_local && field == "localhost"
        };
        fields.get(4).filter(|_| (0..4).all(matches)).cloned()
    })
}

fn split_at_colons(line: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_has_the_password() {
        let file = "#*:*:*:*:comment\nshort:line\ndb:5432:graph:other:no\n\
                    db:*:graph:tap:a\\:b\\\\c\r\nlocalhost:*:*:*:local\n";
        let find = |host| password(file, [host, "5432", "graph", "tap"]);
        assert_eq!(find("db").as_deref(), Some("a:b\\c"));
        assert_eq!(find("/var/run/postgresql").as_deref(), Some("local"));
        assert_eq!(find("elsewhere"), None);
    }
}
