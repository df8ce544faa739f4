//! `[queues.NAME.http]`.

use std::sync::Arc;

use sendoff_core::{DeliveredPayload, OnUnknown, Policy, Reconciler, Reply, text::parse_size};
use sendoff_destinations::http::{
    FixedName, FixedValue, Format, Http, HttpReconciler, Method, Options, Secret, Trust,
    UrlTemplate,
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
    "method",
    "send_body",
    "format",
    "keep_reply",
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
    url: Setting<UrlTemplate>,
    reconcile_url: Option<Setting<UrlTemplate>>,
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
        let url = node.need("url", "\"https://worker.internal/path\"")?;
        if let Some(node) = table.get("reconcile_url")
            && policy.on_unknown != OnUnknown::Hold
        {
            return Err(node.bad_key(
                "only a held message is reconciled; set on_unknown = \"hold\" on the queue",
            ));
        }
        let options = read_options(&table)?;
        if policy.delivered_payload != DeliveredPayload::Original && options.keep_reply == 0 {
            return Err(node.bad_key(
                "keep_reply is missing, and the queue's delivered_payload needs the reply; \
                 add one like keep_reply = \"16KiB\"",
            ));
        }
        Ok(Self {
            url: Setting::read(url)?,
            reconcile_url: table.read("reconcile_url", Setting::read)?,
            secrets: table.read("secret", read_secrets)?.unwrap_or_default(),
            headers: read_headers(&table)?,
            bearer: table.read("oidc", BearerConfig::read)?,
            client: ClientConfig::read(&table, url.place())?,
            options,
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
        let destination = Arc::new(
            Http::with_template(&url, &options, trust).map_err(|e| self.client.locate(e))?,
        );

        let mut reconciler: Option<Arc<dyn Reconciler>> = None;
        if let Some(setting) = &self.reconcile_url {
            let asked = setting.resolve()?;
            if asked == url {
                return Err(setting.place.error(
                    "reconcile_url is the same as url, where a question would be taken for a message; \
                     give it a path of its own",
                ));
            }
            let asked = asked.as_fixed().ok_or_else(|| {
                setting.place.error("reconcile_url can have no placeholders; each question has the whole message in its body")
            })?;
            let built = HttpReconciler::new(asked, &options, trust);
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
    let options = Options {
        method: table.read("method", read_method)?.unwrap_or(default.method),
        send_body: table.read("send_body", Node::boolean)?,
        format: table.choice("format", FORMATS)?.unwrap_or(default.format),
        keep_reply: table.read("keep_reply", read_reply_size)?.unwrap_or(default.keep_reply),
        dead_on,
        unknown_on: unknown_on.unwrap_or(default.unknown_on),
        async_on: table.read("async_on", |node| node.list(read_success))?.unwrap_or_default(),
        ..default
    };
    match table.get("format") {
        Some(node) if !options.has_body() => {
            Err(node.bad_key("these requests have no body; remove format, or set send_body = true"))
        }
        _ => Ok(options),
    }
}

fn read_method(node: Node) -> Result<Method> {
    let methods = Options::METHODS;
    node.choice(&methods.each_ref().map(|method| (method.as_str(), method))).cloned()
}

fn read_reply_size(node: Node) -> Result<usize> {
    let size = parse_size(node.text_like("a size like \"16KiB\"")?)
        .map_err(|error| node.bad_value(error))?;
    if !(1..=Reply::MAX_BODY).contains(&size) {
        return Err(node.bad_value("must be from 1B to 1MiB; remove the key to keep no reply"));
    }
    Ok(size)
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
