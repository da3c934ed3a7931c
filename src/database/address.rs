//! Where a database is and how to log in, with the meaning that libpq gives to each key.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::conninfo::{self, Keys, malformed, unusable};
use super::defaults::{self, Purpose};
use super::tls::{Mode, Tls};
use crate::config::Secret;
use crate::model::{Result, printable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

const IGNORED: &[&str] = &[
    // libpq's keys that graphtap sets itself.
    "application_name",
    "fallback_application_name",
    "client_encoding",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "replication",
    // libpq's keys that matter only to a feature whose use is refused by name, or to none.
    "sslpassword",
    "krbsrvname",
    "gsslib",
    "gssdelegation",
    "sslcompression",
    "sslkeylogfile",
    "max_protocol_version",
    // What hosted providers add to their URLs for Prisma, node-postgres and JDBC.
    "pgbouncer",
    "supa",
    "workaround",
    "schema",
    "connection_limit",
    "pool_timeout",
    "socket_timeout",
    "statement_cache_size",
    "max_idle_connection_lifetime",
    "uselibpqcompat",
    "ApplicationName",
    "currentSchema",
    "prepareThreshold",
    "reWriteBatchedInserts",
    "tcpKeepAlive",
];

const AUTHENTICATION_METHODS: [&str; 7] = [
    "none",
    "password",
    "md5",
    "scram-sha-256",
    "gss",
    "sspi",
    "oauth",
];

#[derive(PartialEq, Eq)]
pub struct Address {
    /// Never empty.
    pub hosts: Vec<Host>,
    pub shuffles_hosts: bool,
    pub target: Target,
    pub user: String,
    password: Option<Secret>,
    passfile: Option<String>,
    pub dbname: String,
    pub options: Option<String>,
    /// For each host, and each of its IP addresses.
    pub connect_timeout: Duration,
    pub tls: Tls,
    pub channel_binding: Use,
    /// The methods that the server may ask for, as `require_auth` names them.
    pub authentication: Vec<&'static str>,
    /// The user that must own a Unix socket's server.
    pub peer: Option<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Host {
    /// A name, an IP address, or the folder of a Unix socket.
    pub name: String,
    /// Saves looking the name up.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    /// `@` starts a name in Linux's abstract namespace.
    pub fn is_socket(&self) -> bool {
        self.ip.is_none() && self.name.starts_with(['/', '@'])
    }
}

/// Which of several hosts to take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// The first primary, or else the first standby.
    Any,
    Primary,
    ReadWrite,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Disable,
    Prefer,
    Require,
}

impl Address {
    pub fn parse(text: &str, purpose: Purpose) -> Result<Self> {
        let mut keys = conninfo::parse(text)?;
        keys.retain(|key, _| !IGNORED.contains(&key.as_str()));
        if let Some(value) = keys.remove("channelBinding") {
            keys.insert("channel_binding".into(), value);
        }
        let least_tls = least_tls(&mut keys)?;
        defaults::fill(&mut keys, purpose)?;
        keys.retain(|key, value| !value.is_empty() && !IGNORED.contains(&key.as_str()));
        let address = Self::from_keys(&mut keys, least_tls, purpose)?;
        match keys.keys().next() {
            None => Ok(address),
            Some(key) => Err(
                unusable(&format!("`{}` is not a supported key", printable(key)))
                    .remedy("correct or remove it; docs/connecting.md lists the keys"),
            ),
        }
    }

    /// Removes the keys that it understands.
    fn from_keys(keys: &mut Keys, least_tls: Mode, purpose: Purpose) -> Result<Self> {
        choice(keys, "gssencmode", &[("prefer", ()), ("disable", ())])?;
        choice(keys, "min_protocol_version", &[("3.0", ())])?;
        let user = keys.remove("user");
        let user = user.ok_or_else(|| malformed("it names no user"))?;
        let timeout = keys.remove("connect_timeout").map_or(Ok(0), |s| s.parse());
        let targets = [
            ("any", Target::Any),
            ("primary", Target::Primary),
            ("read-write", Target::ReadWrite),
        ];
        let uses = [
            ("prefer", Use::Prefer),
            ("disable", Use::Disable),
            ("require", Use::Require),
        ];
        let balancing = [("disable", false), ("random", true)];
        Ok(Self {
            hosts: hosts(keys, purpose)?,
            shuffles_hosts: choice(keys, "load_balance_hosts", &balancing)?,
            target: choice(keys, "target_session_attrs", &targets)?,
            password: keys.remove("password").map(Secret::new),
            passfile: keys.remove("passfile"),
            dbname: keys.remove("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: keys.remove("options"),
            connect_timeout: match timeout {
                Ok(..=0_i32) => CONNECT_TIMEOUT,
                Ok(seconds) => Duration::from_secs(seconds.unsigned_abs().into()),
                Err(_) => return Err(malformed("`connect_timeout` is not a number of seconds")),
            },
            tls: tls(keys, least_tls)?,
            channel_binding: choice(keys, "channel_binding", &uses)?,
            authentication: authentication(keys)?,
            peer: keys.remove("requirepeer"),
        })
    }

    /// Reads the password file anew, so that a reconnect picks up a changed password.
    pub fn password(&self, host: &Host) -> Option<Secret> {
        self.password.clone().or_else(|| {
            let file = std::fs::read_to_string(self.passfile.as_ref()?).ok()?;
            let wanted = [
                &*host.name,
                &host.port.to_string(),
                &self.dbname,
                &self.user,
            ];
            defaults::password(&file, wanted).map(Secret::new)
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = self.hosts.iter();
        let hosts = Vec::from_iter(hosts.map(|host| format!("{}:{}", host.name, host.port)));
        f.write_str(&printable(&format!("{}/{}", hosts.join(","), self.dbname)))
    }
}

/// Removes a key that has one of some values. The first is the default.
fn choice<T: Copy>(keys: &mut Keys, key: &str, values: &[(&str, T)]) -> Result<T> {
    let given = keys.remove(key);
    let is_given = |name: &str| {
        given
            .as_ref()
            .is_none_or(|given| given.eq_ignore_ascii_case(name))
    };
    let found = values.iter().find(|(name, _)| is_given(name));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names = Vec::from_iter(values.iter().map(|(name, _)| *name));
        unusable(&format!(
            "`{key}` has a value that graphtap does not support"
        ))
        .remedy(format!("give it one of {}", names.join(", ")))
    })
}

fn hosts(keys: &mut Keys, purpose: Purpose) -> Result<Vec<Host>> {
    let lists = ["host", "hostaddr", "port"].map(|key| keys.remove(key).unwrap_or_default());
    let [names, ips, ports] = [0, 1, 2].map(|n| Vec::from_iter(lists[n].split(',').map(str::trim)));
    let count = names.len().max(ips.len());
    let fits = |list: &[&str]| list.len() == count || list == [""];
    if !fits(&names) || !fits(&ips) || !(fits(&ports) || ports.len() == 1) {
        return Err(malformed("its lists of hosts and ports differ in length"));
    }
    let host = |index: usize| {
        let [name, ip, port] = [&names, &ips, &ports]
            .map(|list| Some(list[index % list.len()]).filter(|entry| !entry.is_empty()));
        let port = (port.map_or(Ok(5432), str::parse))
            .map_err(|_| malformed("the port is not a number up to 65535"))?;
        Ok(Host {
            name: (name.or(ip).unwrap_or_else(|| defaults::host(port, purpose))).into(),
            ip: (ip.map(str::parse).transpose())
                .map_err(|_| malformed("`hostaddr` is not an IP address"))?,
            port,
        })
    };
    (0..count).map(host).collect()
}

/// What other drivers' keys ask of TLS, which no `sslmode` may weaken.
fn least_tls(keys: &mut Keys) -> Result<Mode> {
    let ssl = [
        ("false", Mode::Disable),
        ("0", Mode::Disable),
        ("true", Mode::Require),
        ("1", Mode::Require),
        ("require", Mode::Require),
    ];
    let prisma = [
        ("accept_invalid_certs", Mode::Disable),
        ("strict", Mode::VerifyFull),
    ];
    let jdbc = [
        ("org.postgresql.ssl.NonValidatingFactory", Mode::Disable),
        ("org.postgresql.ssl.DefaultJavaSSLFactory", Mode::VerifyFull),
    ];
    let least = (choice(keys, "ssl", &ssl)?)
        .max(choice(keys, "sslaccept", &prisma)?)
        .max(choice(keys, "sslfactory", &jdbc)?);
    if least > Mode::Disable && keys.get("sslmode").is_some_and(|mode| mode == "disable") {
        return Err(unusable("it both asks for TLS and has sslmode=disable").remedy("remove one"));
    }
    Ok(least)
}

fn tls(keys: &mut Keys, least: Mode) -> Result<Tls> {
    let modes = [
        ("prefer", Mode::Prefer),
        ("disable", Mode::Disable),
        ("allow", Mode::Prefer),
        ("require", Mode::Require),
        ("no-verify", Mode::Require),
        ("verify-ca", Mode::VerifyCa),
        ("verify-full", Mode::VerifyFull),
    ];
    if choice(keys, "requiressl", &[("0", false), ("1", true)])? {
        keys.entry("sslmode".into()).or_insert("require".into());
    }
    let direct = choice(
        keys,
        "sslnegotiation",
        &[("postgres", false), ("direct", true)],
    )?;
    let least = if direct {
        least.max(Mode::Require)
    } else {
        least
    };
    let (mode, roots) = match (
        choice(keys, "sslmode", &modes)?.max(least),
        keys.remove("sslrootcert"),
    ) {
        // Anyone can get a public certificate for some name, so the name must be checked.
        (_, Some(roots)) if roots == "system" => (Mode::VerifyFull, None),
        (Mode::VerifyCa, None) => (Mode::VerifyFull, None),
        (Mode::Require, Some(roots)) => (Mode::VerifyCa, Some(roots)),
        other => other,
    };
    let identity = match (keys.remove("sslcert"), keys.remove("sslkey")) {
        (Some(certificate), None) => Some((certificate.clone(), certificate)),
        (certificate, key) => certificate.zip(key),
    };
    let certificate_use = [
        ("allow", Use::Prefer),
        ("disable", Use::Disable),
        ("require", Use::Require),
    ];
    let certificate_use = choice(keys, "sslcertmode", &certificate_use)?;
    if certificate_use == Use::Require && identity.is_none() {
        return Err(unusable("it requires a client certificate and names none")
            .remedy("give sslcert=FILE and sslkey=FILE"));
    }
    let oldest = [("TLSv1.2", 2), ("TLSv1.3", 3), ("TLSv1.1", 2), ("TLSv1", 2)];
    let newest = [("TLSv1.3", 3), ("TLSv1.2", 2)];
    Ok(Tls {
        mode,
        roots,
        revocations: keys.remove("sslcrl"),
        revocations_folder: keys.remove("sslcrldir"),
        identity: identity.filter(|_| certificate_use != Use::Disable),
        direct,
        sends_name: choice(keys, "sslsni", &[("1", true), ("0", false)])?,
        versions: choice(keys, "ssl_min_protocol_version", &oldest)?
            ..=choice(keys, "ssl_max_protocol_version", &newest)?,
    })
}

/// `require_auth` lists the methods that are allowed or, each after a `!`, those that are not.
fn authentication(keys: &mut Keys) -> Result<Vec<&'static str>> {
    let Some(list) = keys.remove("require_auth") else {
        return Ok(AUTHENTICATION_METHODS.into());
    };
    let prefix = if list.starts_with('!') { "!" } else { "" };
    let listed = list.split(',').map(|entry| {
        let name = entry.strip_prefix(prefix);
        name.filter(|name| AUTHENTICATION_METHODS.contains(name))
    });
    let listed = listed.collect::<Option<Vec<_>>>().ok_or_else(|| {
        unusable("`require_auth` is not a list of methods").remedy(format!(
            "list some of {}, with a ! before all or none",
            AUTHENTICATION_METHODS.join(", ")
        ))
    })?;
    let methods = AUTHENTICATION_METHODS.into_iter();
    Ok(Vec::from_iter(methods.filter(|method| {
        listed.contains(method) == prefix.is_empty()
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Address> {
        Address::parse(text, Purpose::Sink)
    }

    #[test]
    fn every_spelling_means_the_same() {
        let spellings = [
            "postgresql://tap:it's%20a%2F%23@db:6432/graph?sslmode=require",
            "postgres://tap:it's%20a%2F#@db:6432/graph?ssl=true&application_name=x",
            "postgres://tap:it's%20a%2F#@db:6432/graph?ssl=true&sslmode=prefer&pgbouncer=true",
            "jdbc:postgresql://db:6432/graph?user=tap&password=it's%20a/#&ssl=require",
            r"host=db port = 6432 user=tap password='it\'s a/#' dbname=graph sslmode=require",
            r"host=db port=6432 user=tap password=it's\ a/# dbname=graph requiressl=1",
            r#"{"type":"jdbc","protocol":"postgresql","host":"db","port":"6432","databaseName":"graph",
                "user":"tap","password":"it's a/#","ssl":true}"#,
        ];
        for spelling in spellings {
            let address = parse(spelling).unwrap();
            assert_eq!(address.to_string(), "db:6432/graph");
            assert_eq!(address.user, "tap");
            assert_eq!(address.password, Some(Secret::new("it's a/#")));
            assert_eq!(address.tls.mode, Mode::Require);
        }
    }

    #[test]
    fn hosts_are_paired_with_their_ports() {
        for (text, hosts) in [
            ("postgres://u@a:1,[::1],%2Frun:3/d", "a:1,::1:5432,/run:3/d"),
            ("postgres://u@/d?host=a,b&port=7", "a:7,b:7/d"),
            (
                "user=u hostaddr=10.0.0.1,10.0.0.2 port=1,2",
                "10.0.0.1:1,10.0.0.2:2/u",
            ),
            ("postgres://u@", "localhost:5432/u"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), hosts);
        }
        assert!(parse("user=u host=a,b,c port=1,2").is_err());
    }

    #[test]
    fn a_refusal_never_quotes_the_password() {
        for text in [
            "postgresql://tap:12/hunter2@db/graph",
            "postgresql://tap:12/?hunter2@db/graph?sslmode=require",
            "postgresql://tap:hunter2/graph",
            "mysql://tap:hunter2@db/graph",
            "host=db user=tap password=a hunter2",
            "user=tap sslmode=hunter2",
            r#"{"password": hunter2}"#,
            "hunter2",
            "",
        ] {
            let error = parse(text).err().expect(text);
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }
}
