//! `[queues.NAME.http]`.

use std::sync::Arc;

use sendoff_core::{OnUnknown, Policy, Reconciler};
use sendoff_destinations::http::{
    FixedName, FixedValue, Format, Http, HttpReconciler, Options, Secret, Trust, Url,
};
use sendoff_relay::Endpoint;

use super::{
    Result,
    bearer::BearerConfig,
    client::ClientConfig,
    document::{Node, Table},
    setting::Setting,
};

pub(super) const KEYS: &[&str] = &[
    "url",
    "format",
    "secret",
    "headers",
    "dead_on",
    "unknown_on",
    "async_on",
    "reconcile_url",
    "http2",
    "ca_file",
    "cert_file",
    "key_file",
    "proxy",
    "proxy_ca_file",
    "allow_hosts",
    "oidc",
];

pub(super) const FORMATS: &[(&str, Format)] =
    &[("raw", Format::Raw), ("envelope", Format::Envelope), ("cloudevents", Format::CloudEvents)];

/// An HTTP destination whose secrets have not been read.
#[derive(Clone, Debug)]
pub(super) struct HttpConfig {
    url: Setting<Url>,
    reconcile_url: Option<Setting<Url>>,
    secrets: Vec<Setting<Secret>>,
    headers: Vec<(FixedName, Setting<FixedValue>)>,
    pub(super) bearer: Option<BearerConfig>,
    client: ClientConfig,
    /// The options that need no secret.
    options: Options,
}

impl HttpConfig {
    pub(super) fn read(node: Node, policy: &Policy) -> Result<Self> {
        let table = node.table(KEYS)?;
        let url = table.get("url").ok_or_else(|| {
            node.bad_key("url is missing; add one like url = \"https://worker.internal/path\"")
        })?;
        if let Some(node) = table.get("reconcile_url")
            && policy.on_unknown != OnUnknown::Hold
        {
            return Err(node.bad_key(
                "only a held message is reconciled; set on_unknown = \"hold\" on the queue",
            ));
        }
        Ok(Self {
            url: Setting::read(url)?,
            reconcile_url: table.read("reconcile_url", Setting::read)?,
            secrets: table.read("secret", read_secrets)?.unwrap_or_default(),
            headers: read_headers(&table)?,
            bearer: table.read("oidc", BearerConfig::read)?,
            client: ClientConfig::read(&table, url.place())?,
            options: read_options(&table)?,
        })
    }

    pub(super) fn connect(&self, trust: &mut Trust) -> Result<Endpoint> {
        let headers = self.headers.iter().map(|(name, value)| Ok((name.clone(), value.resolve()?)));
        let options = Options {
            secrets: self.secrets.iter().map(Setting::resolve).collect::<Result<_>>()?,
            headers: headers.collect::<Result<_>>()?,
            ..self.options.clone()
        };
        let mut options = self.client.apply(options, trust)?;
        options.bearer = self.bearer.as_ref().map(|it| it.connect(&options, trust)).transpose()?;
        let url = self.url.resolve()?;
        let destination =
            Arc::new(Http::new(&url, &options, trust).map_err(|e| self.client.locate(e))?);

        let mut reconciler: Option<Arc<dyn Reconciler>> = None;
        if let Some(setting) = &self.reconcile_url {
            let asked = setting.resolve()?;
            if asked == url {
                return Err(setting.place.error(
                    "reconcile_url is the same as url, where a question would be taken for a message; \
                     give it a path of its own",
                ));
            }
            let built = HttpReconciler::new(&asked, &options, trust);
            reconciler = Some(Arc::new(built.map_err(|error| setting.place.error(error))?));
        }
        Ok(Endpoint { destination, reconciler })
    }
}

fn read_secrets(node: Node) -> Result<Vec<Setting<Secret>>> {
    let secrets = node.list(Setting::read_secret)?;
    if secrets.is_empty() {
        return Err(node.bad_key("the list is empty; remove the key to send unsigned requests"));
    }
    Ok(secrets)
}

fn read_headers(table: &Table) -> Result<Vec<(FixedName, Setting<FixedValue>)>> {
    let mut seen = Vec::new();
    table.read_each("headers", |node| {
        let name: FixedName = node.key().parse().map_err(|error| node.bad_key(error))?;
        if seen.contains(&name) {
            return Err(node.bad_key("this header is given twice; names have no case"));
        }
        seen.push(name.clone());
        Ok((name, Setting::read(node)?))
    })
}

fn read_options(table: &Table) -> Result<Options> {
    let default = Options::default();
    let dead_on = table.read("dead_on", |node| read_codes(node, &[]))?.unwrap_or_default();
    let unknown_on = table.read("unknown_on", |node| read_codes(node, &dead_on))?;
    Ok(Options {
        format: table.choice("format", FORMATS)?.unwrap_or(default.format),
        dead_on,
        unknown_on: unknown_on.unwrap_or(default.unknown_on),
        async_on: table.read("async_on", |node| node.list(read_success))?.unwrap_or_default(),
        ..default
    })
}

fn read_success(node: Node) -> Result<u16> {
    Ok(u16::try_from(node.number(200, 299)?).expect("it is at most 299"))
}

fn read_codes(node: Node, dead_on: &[u16]) -> Result<Vec<u16>> {
    node.list(|item| {
        let code = u16::try_from(item.number(300, 599)?).expect("it is at most 599");
        if dead_on.contains(&code) {
            return Err(item.bad_value(format!("{code} is in dead_on too; keep it in one list")));
        }
        Ok(code)
    })
}
