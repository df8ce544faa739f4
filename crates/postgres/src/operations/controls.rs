//! Pausing and limiting whichever an operator has named: a whole queue, or one tenant in it.

use super::{Actor, Overrides, Setting, TenantOverrides, TenantSetting};
use crate::{Database, Error};

#[doc(hidden)]
impl Database {
    /// As [`set_paused`](Self::set_paused) or [`set_tenant_paused`](Self::set_tenant_paused).
    pub async fn pause_queue_or_tenant(
        &self,
        (queue, tenant): (&str, Option<&str>),
        paused: bool,
        actor: &Actor,
    ) -> Result<(), Error> {
        match tenant {
            Some(tenant) => self.set_tenant_paused(queue, tenant, paused, actor).await,
            None => self.set_paused(queue, paused, actor).await,
        }
    }

    /// As [`set_overrides`](Self::set_overrides), which takes no weight, or [`set_tenant`](Self::set_tenant).
    pub async fn limit_queue_or_tenant(
        &self,
        (queue, tenant): (&str, Option<&str>),
        clear: &[TenantSetting],
        set: TenantOverrides,
        actor: &Actor,
    ) -> Result<(), Error> {
        if let Some(tenant) = tenant {
            return self.set_tenant(queue, tenant, clear, set, actor).await;
        }
        let is_cleared = |setting: &Setting| clear.iter().any(|it| it.name() == setting.name());
        let clear: Vec<_> = Setting::ALL.into_iter().filter(is_cleared).collect();
        let set = Overrides { rate: set.rate, burst: set.burst, concurrency: set.concurrency };
        self.set_overrides(queue, &clear, set, actor).await
    }
}
