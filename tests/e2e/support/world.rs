//! The databases of most tests, and the pipeline that most of them run.

use super::{Db, Imitation, Layout, Postgres, Tap};

/// The tables of `tests/subgraph`.
pub const ENTITIES: &[&str] = &[
    "account",
    "pool",
    "market_daily_snapshot",
    "specimen",
    "transfer",
    "tick",
    "tick_stats_hour",
    "tick_stats_day",
];
pub const MUTABLE: &[&str] = ENTITIES.split_at(4).0;

/// A pipeline from the subgraph `demo` to the Postgres in the secret `SINK`. Each entity in
/// `latest` goes to a table of its name, and each in `history` to `NAME_history`.
pub fn mirror(latest: &[&str], history: &[&str]) -> String {
    mirror_of("subgraphs: [{name: demo}]", latest, history)
}

/// The same, with the sources' other keys given: `subgraphs: [{name: a}], confirmations: 3`.
/// The sinks come last, so that more can be appended.
pub fn mirror_of(source_keys: &str, latest: &[&str], history: &[&str]) -> String {
    let entities = std::collections::BTreeSet::from_iter(latest.iter().chain(history));
    let source =
        |name| format!("\n  {name}: {{type: subgraph_entity, name: {name}, {source_keys}}}");
    let transform =
        |name| format!("\n  {name}_history: {{sql: select * from {name}, primary_key: vid}}");
    let sink = |name| {
        format!(
            "\n  to_{name}: {{type: postgres, from: {name}, schema: public, table: {name}, secret_name: SINK}}"
        )
    };
    let tables = latest
        .iter()
        .map(|name| name.to_string())
        .chain(history.iter().map(|name| format!("{name}_history")));
    format!(
        "sources:{}\ntransforms:{}\nsinks:{}\n",
        entities.iter().map(source).collect::<String>(),
        if history.is_empty() {
            " {}".into()
        } else {
            history.iter().map(transform).collect::<String>()
        },
        tables.map(sink).collect::<String>()
    )
}

/// One cluster with two databases: `source`, which holds an imitated subgraph named `demo` that
/// has no blocks yet, and an empty `sink`.
pub struct World {
    pub subgraph: Imitation,
    pub source: Db,
    pub sink: Db,
    pub postgres: Postgres,
}

impl World {
    pub fn new() -> Self {
        Self::on(Postgres::start(), Layout::v1())
    }

    pub fn on(postgres: Postgres, layout: Layout) -> Self {
        let (source, sink) = (postgres.database("source"), postgres.database("sink"));
        Self {
            subgraph: Imitation::deploy_with(&source, "demo", layout),
            source,
            sink,
            postgres,
        }
    }

    /// graphtap with this source, and this sink as the secret `SINK`.
    pub fn tap(&self, yaml: &str) -> Tap {
        Tap::new(yaml)
            .source(&self.source.url())
            .secret("SINK", &self.sink.url())
    }

    /// Checks every table that [`mirror`] with the same lists fills.
    #[track_caller]
    pub fn assert_mirrored(&self, latest: &[&str], history: &[&str]) {
        for table in latest {
            self.subgraph.assert_latest(table, &self.sink, table);
        }
        for table in history {
            self.subgraph
                .assert_history(table, &self.sink, &format!("{table}_history"));
        }
    }

    /// Checks that graphtap has left no slot or publication in the source, and no table in the sink.
    #[track_caller]
    pub fn assert_untouched(&self) {
        const NOTHING: [&str; 0] = [];
        assert_eq!(
            self.source
                .column("select slot_name from pg_replication_slots"),
            NOTHING,
            "slots"
        );
        assert_eq!(
            self.source.column("select pubname from pg_publication"),
            NOTHING,
            "publications"
        );
        assert_eq!(
            self.sink
                .column("select relid::regclass from pg_stat_user_tables"),
            NOTHING,
            "sink tables"
        );
    }
}
