//! Reads one sink of a pipeline file: the keys that all sinks have, then those of its type.

use crate::config::{Content, Node, Problem};
use crate::sink::{ENTITY_PLACEHOLDER, FEATURES, SecretKey, SinkPlan, SinkType, TYPES};

/// Leaves the name to the caller.
pub fn read(node: &Node) -> Result<SinkPlan, Problem> {
    let kind = sink_type(node)?;
    let common_keys: &[&str] = match kind.secret {
        SecretKey::None => &["from"],
        _ => &["from", "secret_name"],
    };
    let options = (kind.options.read)(node, common_keys)?;
    check_placeholders(node, options.boxed().target_key().map(|(key, _)| key))?;
    let from = node.required("from")?.decode()?;
    let secret_name = match kind.secret {
        SecretKey::Required(_) => Some(node.required("secret_name")?.decode()?),
        _ => node.get("secret_name").map_or(Ok(None), Node::decode)?,
    };
    node.check_secret_name("secret_name", secret_name.as_deref())?;
    Ok(SinkPlan {
        name: String::new(),
        from,
        kind,
        secret_name,
        options,
        handlers: Vec::new(),
    })
}

/// A placeholder that is not filled in would become part of a name.
fn check_placeholders(node: &Node, target_key: Option<&str>) -> Result<(), Problem> {
    for key in target_key.into_iter().chain(["schema", "url"]) {
        let Some(Content::Text(text)) = node.get(key).map(|value| &value.content) else {
            continue;
        };
        let names = text.split('{').skip(1);
        let unknown = names
            .filter_map(|rest| Some(rest.split_once('}')?.0))
            .filter(|name| {
                !name.is_empty() && name.chars().all(|c| c.is_alphabetic() || "_- ".contains(c))
            })
            .map(|name| format!("{{{name}}}"))
            .find(|found| Some(key) != target_key || found != ENTITY_PLACEHOLDER);
        if let Some(unknown) = unknown {
            let remedy = match target_key {
                Some(key) => format!("the only one is `{ENTITY_PLACEHOLDER}`, in `{key}`"),
                None => "this type of sink has none, so write the value out".into(),
            };
            let message = format!("`{key}` has the placeholder `{unknown:.60}`, which is unknown");
            return node.refuse(key, &message, &remedy);
        }
    }
    Ok(())
}

fn sink_type(node: &Node) -> Result<&'static SinkType, Problem> {
    node.entries()
        .map_err(|_| node.expected("a mapping with a `type`"))?;
    let tag = node.required("type")?;
    let typed = tag.text("a name")?;
    let name = typed.to_lowercase();
    if let Some(kind) = TYPES.iter().find(|kind| kind.name == name) {
        return Ok(kind);
    }
    let problem = if FEATURES.contains(&name.as_str()) {
        Problem::new(format!("this build has no `{name}` sink"))
            .remedy("install graphtap with its default features")
    } else {
        Problem::unknown_choice(typed, &Vec::from_iter(TYPES.iter().map(|kind| kind.name)))
    };
    Err(problem.at(tag.place))
}
