use super::Subject;
use crate::support::*;

struct Table<const POOLED: bool> {
    db: Db,
    proxy: Proxy,
    _pooler: Option<PgBouncer>,
}

impl<const POOLED: bool> Subject for Table<POOLED> {
    const COMMIT: &str = "; commit";

    fn start(world: &World) -> Self {
        let pooler = POOLED.then(|| PgBouncer::to(&world.postgres));
        let port = pooler.as_ref().map_or(world.postgres.port, |p| p.port);
        Self {
            db: world.sink.clone(),
            proxy: Proxy::to(port),
            _pooler: pooler,
        }
    }

    fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    fn keys(&self) -> String {
        "type: postgres, schema: public, table: account, secret_name: SUBJECT".into()
    }

    fn secret(&self) -> String {
        self.db.url_via(&self.proxy)
    }

    fn accounts(&self) -> Vec<String> {
        let rows = self.db.try_rows("select id || ' ' || balance from account");
        rows.into_iter().flatten().flatten().flatten().collect()
    }
}

conformance!(Table<false>);

/// Through PgBouncer in transaction mode.
mod pooled {
    conformance!(super::Table<true>);
}
