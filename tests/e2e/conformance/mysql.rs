use super::Subject;
use crate::support::*;

struct Table<const MARIADB: bool>(MySql, Proxy);

impl<const MARIADB: bool> Subject for Table<MARIADB> {
    /// The command's byte, and then the statement.
    const COMMIT: &str = "\x03COMMIT";

    fn start(_: &World) -> Self {
        let db = MySql::new(if MARIADB {
            Flavor::MariaDb
        } else {
            Flavor::MySql
        });
        let proxy = Proxy::to(db.port);
        Self(db, proxy)
    }

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn keys(&self) -> String {
        format!(
            "type: mysql, schema: {}, table: account, secret_name: SUBJECT",
            self.0.database
        )
    }

    fn secret(&self) -> String {
        // The proxy must be able to read a commit.
        self.0.url_on(self.1.port) + "?ssl=false"
    }

    fn accounts(&self) -> Vec<String> {
        self.0
            .try_run("SELECT CONCAT(id, ' ', balance) FROM account")
            .unwrap_or_default()
    }
}

conformance!(Table<false>);

mod mariadb {
    conformance!(super::Table<true>);
}
