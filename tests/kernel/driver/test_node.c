// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Made-up hardware below Linux's own cpufreq, powercap and uncore code. A lower clock really slows the CPUs,
 * and the energy counter follows. The tests steer it through /sys/module/test_node/parameters.
 */
#include <linux/cpufreq.h>
#include <linux/hrtimer.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/powercap.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <asm/amd_hsmp.h>

#define CORE_TOP_KHZ 3000000
#define CORE_STEPS 12 /* of 200 MHz */
#define UNCORE_TOP_KHZ 2400000
#define UNCORE_LOWEST_KHZ 1200000
#define TICK_NS (4 * NSEC_PER_MSEC)
#define HAS_CLUSTERS (LINUX_VERSION_CODE >= KERNEL_VERSION(6, 12, 0))

/* The share of the work, in percent, whose speed follows each clock. */
static unsigned int core_bound = 60, uncore_bound = 40;
module_param(core_bound, uint, 0644);
module_param(uncore_bound, uint, 0644);
/* The counter wraps here: every few seconds, so that every test meets a wrap. */
static unsigned long range_uj = 1000000000;
module_param(range_uj, ulong, 0644);
/* As TPMI refuses a cluster's minimum below one that was written for its package. */
static unsigned int uncore_floor_khz;
module_param(uncore_floor_khz, uint, 0644);

struct core {
	unsigned int khz;
	struct cpufreq_policy *policy;
	struct freq_qos_request firmware;
	struct hrtimer brake;
};
static DEFINE_PER_CPU(struct core, cores);
static unsigned int uncore_khz[2] = { UNCORE_LOWEST_KHZ, UNCORE_TOP_KHZ };

static DEFINE_RAW_SPINLOCK(meter_lock);
static u64 spent_uj, spent_until_ns;

/* Called before each change of a clock, so that power is constant since the last call. */
static u64 spend(void)
{
	u64 milliwatts = 20000 + uncore_khz[1] / 80, now_ns, total_uj;
	unsigned long flags;
	int cpu;

	for_each_online_cpu(cpu) {
		u64 mhz = per_cpu(cores, cpu).khz / 1000;

		milliwatts += mhz * mhz / 300;
	}
	raw_spin_lock_irqsave(&meter_lock, flags);
	now_ns = ktime_get_ns();
	spent_uj += milliwatts * (now_ns - spent_until_ns) / 1000000;
	spent_until_ns = now_ns;
	total_uj = spent_uj;
	raw_spin_unlock_irqrestore(&meter_lock, flags);
	return total_uj;
}

static int show_spent(char *text, const struct kernel_param *param)
{
	return sprintf(text, "%llu\n", spend());
}
module_param_call(spent_uj, NULL, show_spent, NULL, 0444);

/* Takes from a busy CPU the part of each tick that its clocks would cost it. */
static enum hrtimer_restart brake(struct hrtimer *timer)
{
	unsigned int khz = this_cpu_ptr(&cores)->khz;
	u64 stretch = 1000 + 10ULL * core_bound * (CORE_TOP_KHZ - khz) / khz;
	u64 until_ns;

	if (uncore_khz[1] < UNCORE_TOP_KHZ)
		stretch += 10ULL * uncore_bound * (UNCORE_TOP_KHZ - uncore_khz[1]) / uncore_khz[1];
	until_ns = ktime_get_ns() + TICK_NS - TICK_NS * 1000 / stretch;
	while (!is_idle_task(current) && ktime_get_ns() < until_ns)
		cpu_relax();
	hrtimer_forward_now(timer, TICK_NS);
	return HRTIMER_RESTART;
}

static int start_brake(unsigned int cpu)
{
	struct hrtimer *timer = &per_cpu(cores, cpu).brake;

	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	timer->function = brake;
	hrtimer_start(timer, TICK_NS, HRTIMER_MODE_REL_PINNED_HARD);
	return 0;
}

static int stop_brake(unsigned int cpu)
{
	hrtimer_cancel(&per_cpu(cores, cpu).brake);
	return 0;
}

static struct cpufreq_frequency_table core_steps[CORE_STEPS + 1];

static int core_init(struct cpufreq_policy *policy)
{
	struct core *core = &per_cpu(cores, policy->cpu);

	policy->freq_table = core_steps;
	core->policy = policy;
	if (freq_qos_request_active(&core->firmware)) /* the CPU is back online */
		return 0;
	return freq_qos_add_request(&policy->constraints, &core->firmware, FREQ_QOS_MAX,
				    FREQ_QOS_MAX_DEFAULT_VALUE) < 0 ? -EINVAL : 0;
}

static int core_switch(struct cpufreq_policy *policy, unsigned int index)
{
	spend();
	per_cpu(cores, policy->cpu).khz = core_steps[index].frequency;
	return 0;
}

static unsigned int core_speed(unsigned int cpu)
{
	return per_cpu(cores, cpu).khz;
}

static struct cpufreq_driver core_driver = {
	.name = "test-node",
	.init = core_init,
	.verify = cpufreq_generic_frequency_table_verify,
	.target_index = core_switch,
	.get = core_speed,
	.attr = cpufreq_generic_attr,
};

/* A cap that no file but the limits shows, as under intel_pstate. 0 lifts it. */
static int set_firmware_cap(const char *text, const struct kernel_param *param)
{
	int cpu, khz;

	if (kstrtoint(text, 10, &khz))
		return -EINVAL;
	for_each_present_cpu(cpu)
		freq_qos_update_request(&per_cpu(cores, cpu).firmware, khz ?: FREQ_QOS_MAX_DEFAULT_VALUE);
	return 0;
}
module_param_call(firmware_cap_khz, set_firmware_cap, NULL, NULL, 0200);

/* What was last written to each CPU's two limits, which Linux itself shows nowhere. */
static int show_requests(char *text, const struct kernel_param *param)
{
	int cpu, length = 0;

	for_each_present_cpu(cpu) {
		struct cpufreq_policy *policy = per_cpu(cores, cpu).policy;

		length += sprintf(text + length, "%d %d\n", policy->min_freq_req->pnode.prio,
				  policy->max_freq_req->pnode.prio);
	}
	return length;
}
module_param_call(requests, NULL, show_requests, NULL, 0444);

static int read_energy(struct powercap_zone *zone, u64 *uj)
{
	*uj = spend() % range_uj;
	return 0;
}

static int read_range(struct powercap_zone *zone, u64 *uj)
{
	*uj = range_uj;
	return 0;
}

static int no_reading(struct powercap_zone *zone, int constraint, u64 *value)
{
	return -EOPNOTSUPP;
}

static int no_setting(struct powercap_zone *zone, int constraint, u64 value)
{
	return -EOPNOTSUPP;
}

static const struct powercap_zone_ops meter_ops = {
	.get_energy_uj = read_energy,
	.get_max_energy_range_uj = read_range,
};

/* powercap accepts no zone without these. */
static const struct powercap_zone_constraint_ops power_limit_ops = {
	.get_power_limit_uw = no_reading,
	.set_power_limit_uw = no_setting,
	.get_time_window_us = no_reading,
	.set_time_window_us = no_setting,
};

/* The uncore module's header is not shipped. This is the start of its record, and room for the rest. */
struct uncore_record {
	u64 register_copy;
	u32 first_khz[2];
	int cpu;
	bool is_listed;
	int package, die;
	char rest[2048];
};
static struct uncore_record uncore;
int uncore_freq_add_entry(struct uncore_record *record, int cpu);

/* `end` is 0 for the minimum and 1 for the maximum. */
static int write_uncore(struct uncore_record *record, unsigned int khz, unsigned int end)
{
	khz = rounddown(khz, 100000);
	if (!khz || khz > 12700000 || (end == 0 && khz < uncore_floor_khz))
		return -EINVAL;
	spend();
	uncore_khz[end] = khz;
	return 0;
}

#if HAS_CLUSTERS
static int read_uncore(struct uncore_record *record, unsigned int *khz, unsigned int which)
{
	*khz = uncore_khz[which > 0];
	return which > 2 ? -EOPNOTSUPP : 0;
}
int uncore_freq_common_init(typeof(read_uncore) *, typeof(write_uncore) *);
#define start_uncore() uncore_freq_common_init(read_uncore, write_uncore)
#else
static int read_uncore(struct uncore_record *record, unsigned int *min_khz, unsigned int *max_khz)
{
	*min_khz = uncore_khz[0];
	*max_khz = uncore_khz[1];
	return 0;
}

static int uncore_speed(struct uncore_record *record, unsigned int *khz)
{
	*khz = uncore_khz[1];
	return 0;
}
int uncore_freq_common_init(typeof(read_uncore) *, typeof(write_uncore) *, typeof(uncore_speed) *);
#define start_uncore() uncore_freq_common_init(read_uncore, write_uncore, uncore_speed)
#endif

/* One EPYC socket's mailbox, checked against the kernel's own table of messages. */
static unsigned int boost_mhz[2] = { 0xFFFF, 0xFFFF };
module_param_array(boost_mhz, uint, NULL, 0644);
static int fabric_state = -1; /* automatic */
module_param(fabric_state, int, 0644);

static long hsmp_call(struct file *file, unsigned int command, unsigned long address)
{
	struct hsmp_message message;
	const struct hsmp_msg_desc *rule;
	u32 *word = message.args;

	if (command != HSMP_IOCTL_CMD || copy_from_user(&message, (void __user *)address, sizeof(message)))
		return -EFAULT;
	if (!message.msg_id || message.msg_id >= HSMP_MSG_ID_MAX)
		return -ENOMSG;
	rule = &hsmp_msg_desc_table[message.msg_id];
	if (!(file->f_mode & (rule->type == HSMP_SET ? FMODE_WRITE : FMODE_READ)) ||
	    message.num_args != rule->num_args || message.response_sz != rule->response_sz)
		return -EINVAL;
	if (message.sock_ind)
		return -ENODEV;
	switch (message.msg_id) {
	case HSMP_GET_SOCKET_POWER:
		*word = 100000 + jiffies % 7;
		break;
	case HSMP_GET_SOCKET_FMAX_FMIN:
		*word = 3000 << 16 | 400;
		break;
	case HSMP_GET_BOOST_LIMIT:
		*word = clamp(boost_mhz[*word & 1], 400U, 3000U);
		break;
	case HSMP_SET_BOOST_LIMIT:
		boost_mhz[*word >> 16 & 1] = *word & 0xFFFF;
		break;
	case HSMP_SET_BOOST_LIMIT_SOCKET:
		boost_mhz[0] = boost_mhz[1] = *word;
		break;
	case HSMP_SET_DF_PSTATE:
		fabric_state = *word;
		break;
	case HSMP_SET_AUTO_DF_PSTATE:
		fabric_state = -1;
		break;
	default:
		return -ENOMSG;
	}
	return copy_to_user((void __user *)address, &message, sizeof(message)) ? -EFAULT : 0;
}

static const struct file_operations hsmp_ops = { .owner = THIS_MODULE, .unlocked_ioctl = hsmp_call };
static struct miscdevice hsmp = { .minor = MISC_DYNAMIC_MINOR, .name = "hsmp", .fops = &hsmp_ops, .mode = 0644 };

static int __init test_node_init(void)
{
	struct powercap_control_type *rapl = powercap_register_control_type(NULL, "intel-rapl", NULL);
	int index, error;

	if (IS_ERR(rapl))
		return PTR_ERR(rapl);
	for_each_possible_cpu(index)
		per_cpu(cores, index).khz = CORE_TOP_KHZ;
	for (index = 0; index < CORE_STEPS; index++)
		core_steps[index].frequency = CORE_TOP_KHZ - 200000 * index;
	core_steps[CORE_STEPS].frequency = CPUFREQ_TABLE_END;
	spent_until_ns = ktime_get_ns();

	error = PTR_ERR_OR_ZERO(
		powercap_register_zone(NULL, rapl, "package-0", NULL, &meter_ops, 1, &power_limit_ops));
	error = error ?: cpufreq_register_driver(&core_driver);
	error = error ?: misc_register(&hsmp);
	error = error ?: start_uncore();
	error = error ?: uncore_freq_add_entry(&uncore, 0);
	return error ?: min(0, cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "test_node", start_brake, stop_brake));
}
module_init(test_node_init);

MODULE_DESCRIPTION("Made-up clocks and a meter for hpctune's tests");
MODULE_IMPORT_NS(INTEL_UNCORE_FREQUENCY);
MODULE_LICENSE("Dual MIT/GPL");
