//! Whether a message's sender, as SQS reports it, may act as the user that it names.

use crate::settings::Settings;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UntrustedSender {
    #[error(
        "This service trusts no sender yet. The operator must set GPUSLICE_USER_ROLES, GPUSLICE_IAM_USERS or GPUSLICE_DELEGATES."
    )]
    NobodyTrusted,
    #[error("The request was sent by '{sender}' but names the user '{user}'. Send it as yourself.")]
    OtherUser { sender: String, user: String },
    #[error(
        "The sender's AWS identity ({0}) is not trusted. Sign in with your team's role, or ask the operator to add this ID to GPUSLICE_USER_ROLES or GPUSLICE_IAM_USERS."
    )]
    Unknown(String),
}

/// The trusted senders that bear this user's name. IAM's `aws:userid` has the same form.
pub fn senders_named(settings: &Settings, user: &str) -> Vec<String> {
    let iam_users = settings.iam_users.iter().filter(|(_, name)| *name == user);
    let roles = settings.user_roles.iter().chain(&settings.delegates);
    let sessions = roles.filter(|role| !role.contains(':')).map(|role| format!("{role}:{user}"));
    iam_users.map(|(id, _)| id.clone()).chain(sessions).collect()
}

/// The name that AWS vouches for, if the sender's ID gives one.
pub fn name_of<'a>(settings: &'a Settings, sender: &'a str) -> Option<&'a str> {
    let session = sender.split_once(':').map(|(_, name)| name);
    session.or(settings.iam_users.get(sender).map(String::as_str))
}

/// `sender` is `<role ID>:<session name>` for a role, and the user's ID for an IAM user.
pub fn check(settings: &Settings, sender: &str, user: &str) -> Result<(), UntrustedSender> {
    let Settings { user_roles, iam_users, delegates, .. } = settings;
    if user_roles.is_empty() && iam_users.is_empty() && delegates.is_empty() {
        return Err(UntrustedSender::NobodyTrusted);
    }
    let (principal, session) =
        sender.split_once(':').map_or((sender, None), |(role, name)| (role, Some(name)));
    if delegates.iter().any(|delegate| delegate == sender || delegate == principal) {
        return Ok(());
    }
    let known_as = match session {
        Some(name) => user_roles.iter().any(|role| role == principal).then_some(name),
        None => iam_users.get(principal).map(String::as_str),
    };
    match known_as {
        Some(name) if name == user => Ok(()),
        Some(name) => Err(UntrustedSender::OtherUser { sender: name.into(), user: user.into() }),
        None => Err(UntrustedSender::Unknown(principal.into())),
    }
}
