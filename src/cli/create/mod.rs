//! `graphtap create`: a few questions, then a pipeline file.

mod community;
mod draft;

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use url::Url;

use super::ask::{Question, interactive};
use super::output::{self, cell, count};
use crate::model::{Deployment, Error, Result, nearest, printable};
use crate::pipeline::SubgraphRef;
use crate::sink::endpoint::web_url;
use crate::sink::{SecretKey, TargetQuestion};
use crate::source::catalog::{Catalog, find_table};
use community::{Admin, Published};
use draft::{Draft, EVERY_ENTITY, Keep, SinkChoice};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline's name. The file is NAME.yaml
    name: String,
    /// A project subgraph: a name or deployment id on this graph-node
    #[arg(long, value_name = "SUBGRAPH", conflicts_with = "community")]
    subgraph: Option<String>,
    /// A community subgraph to deploy: a name in the catalog, or a deployment id
    #[arg(long, value_name = "SUBGRAPH")]
    community: Option<String>,
    /// A catalog of community subgraphs, in place of the built-in one
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// The name to deploy a community subgraph under [default: community/ and its own]
    #[arg(long, value_name = "NAME")]
    deploy_as: Option<String>,
    /// graph-node's admin API [default: http://localhost:8020]
    #[arg(
        long,
        value_name = "URL",
        env = "GRAPHTAP_ADMIN_URL",
        hide_env_values = true
    )]
    admin_url: Option<String>,
    /// Deploy a community subgraph without asking
    #[arg(long, short)]
    yes: bool,
    /// Entities, with commas between them, or * for all [default: *]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    entities: Vec<String>,
    /// What the sink holds [default: latest]
    #[arg(long)]
    keep: Option<Keep>,
    /// Where the rows go
    #[arg(long)]
    sink: Option<SinkChoice>,
    /// The sink's schema, topic or table prefix, URL, or folder [default: NAME]
    #[arg(long)]
    target: Option<String>,
    /// The name, not the value, of the secret that holds the sink's address or credentials
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
}

pub async fn create(args: Args, catalog: &Catalog) -> Result<()> {
    check_name(&args.name).map_err(|fault| Error::invalid(fault).at("the pipeline's name"))?;
    let path = PathBuf::from(format!("{}.yaml", args.name));
    if path.exists() {
        return Err(Error::invalid(format!("{} already exists", path.display()))
            .remedy("choose another name, or remove the file"));
    }
    catalog.check().await?;

    let subgraph = choose_subgraph(&args, catalog).await?;
    let deployment = catalog.resolve(&subgraph).await?.current;
    let entities = choose_entities(&args.entities, &deployment, catalog).await?;
    let keep = match args.keep {
        Some(keep) => keep,
        None if interactive() => variant("What should the sink hold?", "--keep")?,
        None => Keep::Latest,
    };
    let sink = args
        .sink
        .map_or_else(|| variant("Where should the rows go?", "--sink"), Ok)?;
    let target = choose_target(&args, sink)?;
    let secret = choose_secret(&args, sink, &target)?;

    let mutable = deployment.tables.iter().filter(|table| !table.immutable);
    let draft = Draft {
        mutable: mutable.map(|table| table.name.clone()).collect(),
        name: args.name,
        subgraph,
        entities,
        keep,
        sink,
        target,
        secret,
    };
    let yaml = draft.to_yaml();
    crate::pipeline::parse(&yaml, &path)?;
    write_new(&path, &yaml)?;
    let export = draft.secret.map_or_else(String::new, |secret| {
        format!("  export {secret}='{}'\n", sink.preset.secret_example)
    });
    output::print(&format!(
        "Wrote {0}. To start it:\n\n{export}  graphtap run {0}\n",
        path.display()
    ))
}

async fn choose_subgraph(args: &Args, catalog: &Catalog) -> Result<SubgraphRef> {
    if let Some(label) = &args.subgraph {
        return catalog.reference(label).await;
    }
    let kind = Question {
        text: "Which kind of source?",
        flag: "--subgraph or --community",
    };
    let kinds = [
        ("Project subgraph: one on this graph-node", false),
        ("Community subgraph: deploy one that is published", true),
    ];
    if args.community.is_some() || kind.one_of(kinds)? {
        return deploy(args, choose_published(args)?, catalog).await;
    }
    let mut entries = catalog.entries().await?;
    entries.retain(|entry| !entry.pending);
    if entries.is_empty() {
        return Err(Error::definite("this graph-node has no subgraphs")
            .remedy("deploy one, or choose a community subgraph"));
    }
    let options = entries.into_iter().map(|entry| {
        let (network, hash) = (entry.key.network, entry.key.hash);
        match entry.name {
            Some(name) => (
                format!("{name}  ({network}, {hash})"),
                SubgraphRef::Name(name),
            ),
            None => (
                format!("{hash}  ({network})"),
                SubgraphRef::Deployment(hash),
            ),
        }
    });
    Question {
        text: "Which subgraph?",
        flag: "--subgraph",
    }
    .one_of(options)
}

fn choose_published(args: &Args) -> Result<Published> {
    let known = community::catalog(args.catalog.as_deref())?;
    let by_id = |id: String| Published {
        name: args.name.clone(),
        deployment: id,
        ..Published::default()
    };
    if let Some(wanted) = &args.community {
        return match known
            .iter()
            .find(|entry| [&entry.name, &entry.deployment].contains(&wanted))
        {
            Some(entry) => Ok(entry.clone()),
            None if community::check_id(wanted).is_ok() => Ok(by_id(wanted.clone())),
            None => Err(Error::invalid(format!(
                "`{}` is neither in the catalog nor a deployment id",
                printable(wanted)
            ))
            .remedy(nearest(wanted, known.iter().map(|entry| &entry.name)))),
        };
    }
    let options = known.into_iter().map(|entry| {
        let about = entry.description.as_deref().unwrap_or(&entry.deployment);
        (
            format!(
                "{}  ({})  {about}",
                entry.name,
                cell(entry.network.as_ref())
            ),
            Some(entry),
        )
    });
    let options = options.chain([("Another, by its deployment id".into(), None)]);
    match (Question {
        text: "Which community subgraph?",
        flag: "--community",
    })
    .one_of(options)?
    {
        Some(entry) => Ok(entry),
        None => Question {
            text: "Its deployment id:",
            flag: "--community",
        }
        .line(None, None, community::check_id)
        .map(by_id),
    }
}

async fn deploy(args: &Args, published: Published, catalog: &Catalog) -> Result<SubgraphRef> {
    let id = published.deployment;
    let entries = catalog.entries().await?;
    let in_use = entries
        .iter()
        .find(|entry| entry.key.hash == id && !entry.pending);
    if let Some(name) = in_use.and_then(|entry| entry.name.clone()) {
        eprintln!("{id} is already deployed, as {}.", printable(&name));
        return Ok(SubgraphRef::Name(name));
    }
    let name = Question {
        text: "Deploy it under the name:",
        flag: "--deploy-as",
    }
    .line(
        args.deploy_as.clone(),
        Some(&printable(&format!("community/{}", published.name))),
        |name| name.split('/').try_for_each(check_name),
    )?;
    if entries
        .iter()
        .any(|entry| entry.name.as_ref() == Some(&name))
    {
        return Err(Error::definite(format!(
            "`{name}` names another subgraph, which deploying would replace"
        ))
        .remedy("choose another name with --deploy-as"));
    }
    let url = Question {
        text: "graph-node's admin API:",
        flag: "--admin-url",
    };
    let admin = Admin::new(&url.line(
        args.admin_url.clone(),
        Some("http://localhost:8020"),
        check_url,
    )?)?;
    if let Some(place) = published.published {
        eprintln!("The id was published at {}", printable(&place));
    }
    if !args.yes {
        let text = format!(
            "Deploy {id} as {name} on {}, and start indexing it?",
            admin.origin()
        );
        Question {
            text: &text,
            flag: "--yes",
        }
        .confirm()?;
    }
    admin.deploy(&name, &id).await?;
    eprintln!("Deployed {id} as {name}.");
    Ok(SubgraphRef::Name(name))
}

async fn choose_entities(
    given: &[String],
    deployment: &Deployment,
    catalog: &Catalog,
) -> Result<Vec<String>> {
    let mut names = given.to_vec();
    if names.is_empty() && interactive() {
        let rows = catalog.estimated_rows(deployment).await?;
        let tables = deployment.tables.iter().map(|table| {
            let rows = count(rows.get(&table.name).unwrap_or(&0), "row");
            (
                format!("{}  (about {rows})", table.entity),
                table.name.clone(),
            )
        });
        let every = (
            "All, with any that later versions add".into(),
            EVERY_ENTITY.into(),
        );
        let question = Question {
            text: "Which entities?",
            flag: "--entities",
        };
        names = question.several_of(std::iter::once(every).chain(tables))?;
    }
    if names.is_empty() || names.iter().any(|name| name == EVERY_ENTITY) {
        return Ok(vec![EVERY_ENTITY.into()]);
    }
    let chosen = names.iter().map(|name| find_table(deployment, name.trim()));
    let chosen: std::collections::BTreeSet<usize> = chosen.collect::<Result<_>>()?;
    let tables = chosen
        .into_iter()
        .filter_map(|index| deployment.tables.get(index));
    Ok(tables.map(|table| table.name.clone()).collect())
}

fn choose_target(args: &Args, sink: SinkChoice) -> Result<String> {
    let name = args.name.replace('-', "_");
    let line = |text, default, check| {
        Question {
            text,
            flag: "--target",
        }
        .line(args.target.clone(), default, check)
    };
    match sink.preset.target {
        TargetQuestion::None => Ok(String::new()),
        TargetQuestion::Name(text) => line(text, Some(name.as_str()), check_name as fn(&str) -> _),
        TargetQuestion::Url(text) => {
            line(text, None, |url| check_url(url).and(check_no_secret(url)))
        }
        TargetQuestion::Path(text) => {
            let path = line(text, Some(&name), check_no_secret)?;
            Ok(path.trim_end_matches('/').into())
        }
    }
}

fn choose_secret(args: &Args, sink: SinkChoice, target: &str) -> Result<Option<String>> {
    let default = (sink.preset.secret_name)(target);
    if matches!(sink.kind.secret, SecretKey::None) || default.is_none() && args.secret.is_none() {
        return Ok(None);
    }
    let question = Question {
        text: "Name of the environment variable that will hold its address and credentials:",
        flag: "--secret",
    };
    let check = |name: &str| {
        let valid = name.starts_with(|c: char| c.is_ascii_uppercase())
            && name
                .chars()
                .all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        valid
            .then_some(())
            .ok_or("give a name in capitals, such as MY_SINK, and not the value")
    };
    question.line(args.secret.clone(), default, check).map(Some)
}

/// Offers a flag's values in the words of its help.
fn variant<T: ValueEnum>(text: &str, flag: &str) -> Result<T> {
    let options = T::value_variants().iter().filter_map(|variant| {
        Some((
            variant.to_possible_value()?.get_help()?.to_string(),
            variant.clone(),
        ))
    });
    Question { text, flag }.one_of(options)
}

fn check_name(name: &str) -> Result<(), &'static str> {
    let valid = name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    valid
        .then_some(())
        .ok_or("use up to 63 letters, digits, - and _, with a letter or digit first")
}

fn check_url(url: &str) -> Result<(), &'static str> {
    web_url(url)
        .map(drop)
        .ok_or("give a URL that starts with http:// or https://")
}

fn check_no_secret(place: &str) -> Result<(), &'static str> {
    if place.is_empty() {
        Err("it cannot be empty")
    } else if Url::parse(place)
        .is_ok_and(|url| url.authority().contains('@') || url.query().is_some())
    {
        Err(
            "leave out the password and the query, which would put a secret in the file; credentials go in --secret",
        )
    } else {
        Ok(())
    }
}

fn write_new(path: &Path, text: &str) -> Result<()> {
    std::fs::File::create_new(path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| Error::definite(format!("cannot write {}: {error}", path.display())))
}
