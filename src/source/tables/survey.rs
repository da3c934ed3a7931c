//! Finds which vids the versions of some blocks have. `vids` says what for.

use tokio_postgres::Client;

use super::relation::Relation;
use crate::source::{Survey, SurveyAnswer, Zone};

/// In the caller's transaction, where sorting is off: `order by` then picks the primary key.
pub(super) async fn run(
    client: &Client,
    deployment: i32,
    relation: &Relation<'_>,
    survey: &Survey,
) -> Result<SurveyAnswer, tokio_postgres::Error> {
    let (name, lower) = (&relation.name, relation.lower());
    let (after, through, width) = (survey.after.block, survey.through, survey.blocks_per_zone);
    let wanted = format!("{lower} > {after} and {lower} <= {through}");
    let wanted = match survey.floor {
        Some(floor) => format!("vid > {floor} and ({wanted}) is true order by vid"),
        None => wanted,
    };
    let sql = format!(
        "with zones (first_block, last_block, lowest, highest) as materialized (
           select min(block), max(block), min(vid), max(vid)
             from (select vid, {lower} from {name} where {wanted}) versions (vid, block)
            group by (block::int8 - ({after})) / {width})
         select coalesce(array_agg(first_block), '{{}}'), coalesce(array_agg(last_block), '{{}}'),
                coalesce(array_agg(lowest), '{{}}'), coalesce(array_agg(highest), '{{}}'),
                (select vid from {name}
                  where vid < (select coalesce(min(lowest), {}) from zones) order by vid desc limit 1),
                coalesce((select block_number::int4 from subgraphs.head where id = {deployment}), -1)
           from zones",
        i64::MAX
    );
    let row = client.query_typed_one(&sql, &[]).await?;
    let (firsts, lasts): (Vec<i32>, Vec<i32>) = (row.try_get(0)?, row.try_get(1)?);
    let (lowest, highest): (Vec<i64>, Vec<i64>) = (row.try_get(2)?, row.try_get(3)?);
    let zones = (firsts.into_iter().zip(lasts)).zip(lowest.into_iter().zip(highest));
    let zones = zones.map(|((first, last), (lowest, highest))| Zone {
        blocks: first..=last,
        vids: lowest..=highest,
    });
    Ok(SurveyAnswer {
        zones: zones.collect(),
        below: row.try_get(4)?,
        head: row.try_get(5)?,
    })
}
