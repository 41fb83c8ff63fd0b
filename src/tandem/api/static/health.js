// Sums up /status in a few words and a tone. Only a server whose replicas all serve is "good".
const UP = ["serving", "rechecking"], ASLEEP = ["stopping", "sleeping"];

// A replica that wakes from sleep has no trouble. One that starts after a fault has.
export const isDown = replica => Boolean(replica.trouble) || ["starting", "failed"].includes(replica.state);

export function health({ trouble, replicas }) {
  if (trouble) return { text: trouble, tone: "bad" };
  const down = replicas.filter(isDown), asleep = replicas.filter(replica => ASLEEP.includes(replica.state));
  if (down.length) return { text: `${down.length} of ${replicas.length} replicas down`, tone: "bad" };
  if (replicas.every(replica => UP.includes(replica.state))) return { text: "Healthy", tone: "good" };
  if (asleep.length === replicas.length) return { text: "Asleep", tone: "idle" };
  if (replicas.some(replica => ["waking", "checking"].includes(replica.state))) return { text: "Waking", tone: "busy" };
  return { text: `${asleep.length} of ${replicas.length} replicas asleep`, tone: "idle" };
}
