//! Where the server is, and how to log in.

use std::time::Duration;

use mysql_async::{Opts, OptsBuilder, SslOpts};
use serde::Deserialize;

use crate::config::{Credentials, Secret, SecretUrl};
use crate::model::Result;

const KEEPALIVE: Duration = Duration::from_secs(30);

/// The fields of Goldsky's JSON.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    protocol: Option<String>,
    host: String,
    port: Option<u16>,
    database_name: Option<String>,
    user: Option<String>,
    password: Option<String>,
    ssl: Option<bool>,
}

impl Credentials for Fields {
    const TYPE: &str = "jdbc";
    const REMEDY: &str = "write it as mysql://USER:PASSWORD@HOST:3306/DATABASE?ssl=true, or as JSON \
        with `host`, `port`, `databaseName`, `user`, `password` and `ssl`";

    fn url_fields(url: &SecretUrl) -> Option<Vec<(&'static str, String)>> {
        let (host, port) = url.host()?;
        Some(vec![
            ("protocol", url.scheme.clone()),
            ("host", host.trim_matches(['[', ']']).into()),
            (
                "port",
                port.map(|port| port.to_string()).unwrap_or_default(),
            ),
            ("databaseName", url.path.clone()),
            ("user", url.user.clone()),
            ("password", url.password.clone()),
        ])
    }
}

pub fn parse(secret: &Secret) -> Result<Opts> {
    let fields = Fields::parse(secret)?;
    if !matches!(fields.protocol.as_deref(), None | Some("mysql" | "mariadb")) {
        return Err(Fields::unusable("its protocol is not mysql or mariadb"));
    }
    if fields.database_name.is_none() {
        return Err(Fields::unusable(
            "it names no database, where graphtap would keep its checkpoint",
        ));
    }
    let tls = match fields.ssl {
        Some(true) => {
            let authorities = rustls_native_certs::load_native_certs().certs;
            let authorities = authorities.iter().map(|der| der.to_vec().into());
            Some(SslOpts::default().with_root_certs(authorities.collect()))
        }
        Some(false) => None,
        // As MySQL's own client does. A new server has a certificate that it signed itself.
        None => Some(SslOpts::default().with_danger_accept_invalid_certs(true)),
    };
    let options = OptsBuilder::default()
        .ip_or_hostname(fields.host)
        .tcp_port(fields.port.unwrap_or(3306))
        .db_name(fields.database_name)
        .user(fields.user)
        .pass(fields.password)
        .ssl_opts(tls)
        .tcp_keepalive(Some(KEEPALIVE))
        // Else the client would move to the Unix socket that the server names, past any tunnel.
        .prefer_socket(false);
    Ok(options.into())
}
