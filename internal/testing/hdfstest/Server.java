import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.reflect.Field;
import org.apache.hadoop.crypto.key.KeyProvider;
import org.apache.hadoop.ha.HAServiceProtocol.RequestSource;
import org.apache.hadoop.ha.HAServiceProtocol.StateChangeRequestInfo;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.protocol.HdfsConstants.SafeModeAction;
import org.apache.hadoop.hdfs.server.datanode.DataNode;
import org.apache.hadoop.hdfs.server.namenode.FSNamesystem;
import org.apache.hadoop.hdfs.server.namenode.LeaseManager;
import org.apache.hadoop.hdfs.server.namenode.NameNode;
import org.apache.hadoop.metrics2.lib.MutableCounterLong;

/**
 * Runs a stock NameNode or DataNode for as long as standard input is open, so that none outlives
 * its test. Each line of input is a command, answered by one line of output.
 */
public class Server {
  private static NameNode namenode;
  private static DataNode datanode;

  public static void main(String[] args) {
    try {
      if (args[0].equals("namenode")) {
        namenode = NameNode.createNameNode(new String[0], new HdfsConfiguration());
      } else {
        datanode = DataNode.createDataNode(new String[0], new HdfsConfiguration());
      }
      BufferedReader commands = new BufferedReader(new InputStreamReader(System.in));
      for (String line; (line = commands.readLine()) != null; ) {
        System.out.println(run(line.split(" ")));
      }
    } catch (Throwable failure) {
      failure.printStackTrace();
    }
    Runtime.getRuntime().halt(1);
  }

  /** A thread that is stopped at work may hold a lock that writes need. */
  private static void suspendWhileIdle(Thread thread) throws InterruptedException {
    for (thread.suspend(); thread.getState() != Thread.State.TIMED_WAITING; thread.suspend()) {
      thread.resume();
      Thread.sleep(1);
    }
  }

  private static Object run(String[] command) throws Exception {
    StateChangeRequestInfo byUser = new StateChangeRequestInfo(RequestSource.REQUEST_BY_USER);
    switch (command[0]) {
      case "activate":
        namenode.getRpcServer().transitionToActive(byUser);
        return "ok";
      case "stand-by":
        namenode.getRpcServer().transitionToStandby(byUser);
        return "ok";
      case "lease": // Hadoop 2.7 has no setting for this.
        Field leases = FSNamesystem.class.getDeclaredField("leaseManager");
        leases.setAccessible(true);
        ((LeaseManager) leases.get(namenode.getNamesystem()))
            .setLeasePeriod(Long.parseLong(command[1]), 3600_000);
        return "ok";
      case "safe-mode":
        return namenode.getRpcServer().setSafeMode(SafeModeAction.valueOf(command[1]), false);
      case "quota":
        namenode.getRpcServer()
            .setQuota(command[1], Long.parseLong(command[2]), Long.parseLong(command[3]), null);
        return "ok";
      case "zone":
        int bits = Integer.parseInt(command[3]);
        KeyProvider keys = namenode.getNamesystem().getProvider();
        keys.createKey(command[2], new byte[bits / 8], KeyProvider.options(keys.getConf()).setBitLength(bits));
        keys.flush();
        namenode.getRpcServer().createEncryptionZone(command[1], command[2]);
        return "ok";
      case "datanodes":
        return namenode.getNamesystem().getNumLiveDataNodes();
      case "reports":
        for (Thread thread : Thread.getAllStackTraces().keySet()) {
          if (!thread.getName().contains("heartbeating to")) {
            continue;
          }
          if (command[1].equals("hold")) {
            suspendWhileIdle(thread);
          } else {
            thread.resume();
          }
        }
        return "ok";
      case "fsyncs":
        Field fsyncs = datanode.getMetrics().getClass().getDeclaredField("fsyncCount");
        fsyncs.setAccessible(true);
        return ((MutableCounterLong) fsyncs.get(datanode.getMetrics())).value();
      default:
        throw new IllegalArgumentException(command[0]);
    }
  }
}
